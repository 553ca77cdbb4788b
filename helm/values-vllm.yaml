# Your own vLLM image under `lastword wrap`, behind the gateway. Add image.repository, which lastword is copied from.
engine:
  image: vllm/vllm-openai:v0.36.0
  command: [vllm, serve, Qwen/Qwen3-8B, --tensor-parallel-size, 2, --max-model-len, 32768]
gpusPerPod: 2
model:
  id: Qwen/Qwen3-8B
  # Status shows it. Change it to roll out new weights that have come under the same name.
  version: "1"
gateway:
  enabled: true
