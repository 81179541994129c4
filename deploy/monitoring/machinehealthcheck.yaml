# Has Cluster API replace a worker whose container runtime no longer answers.
# Set the namespace, the cluster and the selector. The condition comes from
# node-problem-detector.json.
#
# In cluster.x-k8s.io/v1beta2 the same fields are:
#   nodeStartupTimeout    checks.nodeStartupTimeoutSeconds: 0
#   unhealthyConditions   checks.unhealthyNodeConditions, with timeoutSeconds: 300
#   maxUnhealthy          remediation.triggerIf.unhealthyLessThanOrEqualTo
apiVersion: cluster.x-k8s.io/v1beta1
kind: MachineHealthCheck
metadata:
  name: runtime-unresponsive
  namespace: default
spec:
  clusterName: my-cluster
  selector:
    matchLabels:
      cluster.x-k8s.io/deployment-name: my-cluster-workers
  # More at once have a common cause, which new machines would share. A count,
  # as a percentage of a small pool can round down to none.
  maxUnhealthy: 2
  # Left out, this is 10m, and machines that are slow to join are replaced too.
  nodeStartupTimeout: 0s
  unhealthyConditions:
    # Not "Unknown", which says only that criguard could not tell.
    - type: ContainerRuntimeUnresponsive
      status: "True"
      timeout: 5m
