# Your own SGLang image under `lastword wrap`, behind the gateway. Add image.repository, which lastword is copied from.
engine:
  image: lmsysorg/sglang:v1.0.1
  command: [sglang, serve, Qwen/Qwen3-8B, --tp-size, 2, --context-length, 32768]
gpusPerPod: 2
model:
  id: Qwen/Qwen3-8B
  # Status shows it. Change it to roll out new weights that have come under the same name.
  version: "1"
gateway:
  enabled: true
