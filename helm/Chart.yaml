apiVersion: v2
name: lastword
description: An LLM server that loses no request when its GPU, worker or pod goes away
type: application
version: 0.1.0
appVersion: 0.1.0
# For unhealthyPodEvictionPolicy.
kubeVersion: ">=1.27.0-0"
