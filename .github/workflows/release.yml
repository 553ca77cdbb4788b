name: Release

on:
  push:
    tags: ["v[0-9]*"]

permissions: {}

# `bash` also turns on pipefail.
defaults:
  run:
    shell: bash

jobs:
  version:
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    permissions:
      contents: read
    outputs:
      version: ${{ steps.names.outputs.version }}
      image: ${{ steps.names.outputs.image }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Compare the tag with the versions in the source
        id: names
        run: |
          version=$(.ci/version "$GITHUB_REF_NAME")
          # A registry takes lower case only.
          printf '%s\n' "version=$version" "image=ghcr.io/${GITHUB_REPOSITORY,,}" >> "$GITHUB_OUTPUT"

  test:
    needs: version
    permissions:
      contents: read
    uses: ./.github/workflows/test.yml

  packages:
    needs: version
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    permissions:
      contents: read
    env:
      IMAGE: ${{ needs.version.outputs.image }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Build the static programs
        run: docker build --target programs --output target/portable .
      - name: Build the wheel
        run: |
          python3 -m venv target/venv && . target/venv/bin/activate
          grep -E '^(hatchling|pyelftools)==' requirements/check.txt | xargs pip install
          .ci/wheel target/portable target/dist
      - name: Try the wheel
        run: |
          python3 -m venv "$RUNNER_TEMP/fresh"
          "$RUNNER_TEMP/fresh/bin/pip" install --no-index target/dist/*manylinux*.whl
          "$RUNNER_TEMP/fresh/bin/lastword" --version
      - name: Build the chart
        run: .ci/chart "$IMAGE" target/dist
      - uses: actions/upload-artifact@v4
        with:
          name: packages
          path: target/dist
          if-no-files-found: error

  images:
    needs: [version, test, packages]
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    permissions:
      contents: read
      packages: write
    env:
      IMAGE: ${{ needs.version.outputs.image }}
      VERSION: ${{ needs.version.outputs.version }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Make room for libtorch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /opt/hostedtoolcache
      - name: Build both images
        run: |
          # The first label ties an image to this repository.
          labels=(
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
            --label "org.opencontainers.image.version=$VERSION"
            --label "org.opencontainers.image.revision=$GITHUB_SHA"
          )
          docker build "${labels[@]}" --target gateway --tag "$IMAGE-gateway:$VERSION" .
          docker build "${labels[@]}" --target server --tag "$IMAGE:$VERSION" .
          docker run --rm "$IMAGE-gateway:$VERSION" --version
          docker run --rm "$IMAGE:$VERSION" --version
      - name: Push them
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$GH_TOKEN"
          docker push "$IMAGE-gateway:$VERSION"
          docker push "$IMAGE:$VERSION"

  # Last, so that no published chart names an image that is missing.
  publish:
    needs: [version, images]
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
      packages: write
    env:
      GH_REPO: ${{ github.repository }}
      GH_TOKEN: ${{ github.token }}
      VERSION: ${{ needs.version.outputs.version }}
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: packages
      - name: Push the chart
        run: |
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$GH_TOKEN"
          helm push "lastword-$VERSION.tgz" "oci://ghcr.io/${GITHUB_REPOSITORY_OWNER,,}/charts"
      - name: Make the release
        run: |
          sha256sum -- *.whl *.tgz > SHA256SUMS
          flags=(--verify-tag --generate-notes)
          if [[ $VERSION == *-* ]]; then flags+=(--prerelease); fi
          gh release create "$GITHUB_REF_NAME" "${flags[@]}" -- *.whl *.tgz SHA256SUMS
