# A patch that gives a Deployment of vLLM the plug-in, with no change to its image. Put in your registry, and your
# container's name if it is not vllm. Then: kubectl patch deployment vllm --patch-file examples/vllm-plugin.yaml
spec:
  template:
    spec:
      initContainers:
        - name: lastword-plugin
          image: REGISTRY/lastword:0.1.0
          args: [vllm-plugin, /lastword-plugin]
          volumeMounts: [{name: lastword-plugin, mountPath: /lastword-plugin}]
      containers:
        - name: vllm
          env: [{name: PYTHONPATH, value: /lastword-plugin}]
          volumeMounts: [{name: lastword-plugin, mountPath: /lastword-plugin}]
      volumes: [{name: lastword-plugin, emptyDir: {}}]
