# For spot nodes, whose pods may get only 15 s. The gateway moves each stream, also off a pod that is killed.
#
# The grace period stays long: a pod exits as soon as its answers have moved, and they cannot move to new weights.
# Add the nodeSelector and tolerations of your spot pool. Keep the gateway off that pool with gateway.nodeSelector.
withdrawDelaySeconds: 3
gateway:
  enabled: true
