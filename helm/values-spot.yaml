# For spot nodes, whose pods may get only 15 s. The gateway moves each stream, so the grace need not outlast an answer.
#
# Add the nodeSelector and tolerations of your spot pool. Keep the gateway off that pool with gateway.nodeSelector.
gracePeriodSeconds: 15
allowShortServerGrace: true
withdrawDelaySeconds: 3
gateway:
  enabled: true
