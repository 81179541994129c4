# Has Cluster API 1.11 or later replace a worker whose container runtime no longer answers.
# Set the namespace, the cluster and the selector. The condition comes from
# node-problem-detector.json. Two checks on the same machines conflict: if yours have
# one, add only the entry of unhealthyNodeConditions to it.
apiVersion: cluster.x-k8s.io/v1beta2
kind: MachineHealthCheck
metadata:
  name: runtime-unresponsive
  namespace: default
spec:
  clusterName: my-cluster
  selector:
    matchLabels:
      cluster.x-k8s.io/deployment-name: my-cluster-workers
  checks:
    # Left out, this is 10 minutes, and machines that are slow to join are replaced too.
    nodeStartupTimeoutSeconds: 0
    unhealthyNodeConditions:
      # Not "Unknown", which says only that criguard could not tell.
      - type: ContainerRuntimeUnresponsive
        status: "True"
        timeoutSeconds: 300
  remediation:
    triggerIf:
      # More at once have a common cause, which new machines would share. A count,
      # as a percentage of a small pool can round down to none.
      unhealthyLessThanOrEqualTo: 2
