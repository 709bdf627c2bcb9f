# A broker on each node, and an agent that holds neither a token nor a privilege.
#
# The image is your own: Debian with the leasefs package. The secret `leasefs` holds config.toml and
# the files that it names, by absolute paths under /etc/leasefs. Before it makes the pod, an
# orchestrator runs this in the node's broker:
#
#   leasefs grant --name fix --manifest fix.toml >/tmp/fix; mkdir /run/leasefs/fix
#   leasefs mount --token-file /tmp/fix --uid 1000 --gid 1000 /run/leasefs/fix &
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: gvisor
handler: runsc
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: leasefs
spec:
  selector:
    matchLabels: { app: leasefs }
  # A restart ends the node's mounts, so drain it first.
  updateStrategy: { type: OnDelete }
  template:
    metadata:
      labels: { app: leasefs }
    spec:
      automountServiceAccountToken: false
      containers:
        - name: broker
          image: leasefs:local
          command:
            - sh
            - -ec
            - sed "s/@NODE@/$NODE/" /etc/leasefs/config.toml >$LEASEFS_HOME/config.toml; exec leasefs serve
          env:
            - { name: LEASEFS_HOME, value: /var/lib/leasefs }
            # For `host = "@NODE@"` in [fleet].
            - { name: NODE, valueFrom: { fieldRef: { fieldPath: spec.nodeName } } }
          # Only for making mounts that the node can see.
          securityContext: { privileged: true }
          readinessProbe:
            exec: { command: [test, -S, /var/lib/leasefs/control.sock] }
          resources:
            requests: { cpu: "1", memory: 2Gi }
          volumeMounts:
            - { name: config, mountPath: /etc/leasefs, readOnly: true }
            - { name: state, mountPath: /var/lib/leasefs }
            - { name: mounts, mountPath: /run/leasefs, mountPropagation: Bidirectional }
      volumes:
        - { name: config, secret: { secretName: leasefs } }
        - { name: state, hostPath: { path: /var/lib/leasefs, type: DirectoryOrCreate } }
        - { name: mounts, hostPath: { path: /run/leasefs, type: DirectoryOrCreate } }
---
apiVersion: v1
kind: Pod
metadata:
  name: fix
spec:
  runtimeClassName: gvisor
  nodeName: the-node-that-has-the-task
  automountServiceAccountToken: false
  enableServiceLinks: false
  restartPolicy: Never
  securityContext: { runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000 }
  containers:
    - name: agent
      image: agent:local
      workingDir: /workspace
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: { drop: [ALL] }
      volumeMounts:
        - { name: workspace, mountPath: /workspace }
  volumes:
    - { name: workspace, hostPath: { path: /run/leasefs/fix, type: Directory } }
