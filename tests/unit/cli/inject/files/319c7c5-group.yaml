apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: wide
spec:
  leaderWorkerTemplate:
    size: 2
    leaderTemplate:
      spec:
        containers:
          - name: vllm
            image: vllm/vllm-openai:v1
            args: [acme/m, --nnodes=2]
            env:
              - name: GLOWPLUG_DIR
                value: /run/glowplug
              - name: GLOWPLUG_TERMINATION_LOG
                value: /dev/termination-log
              - name: PYTHONPATH
                value: /run/glowplug/plugin
              - name: GLOWPLUG_POD_IPS
                valueFrom:
                  fieldRef:
                    fieldPath: status.podIPs
            volumeMounts:
              - name: glowplug
                mountPath: /run/glowplug
            livenessProbe:
              exec:
                command:
                  - sh
                  - -c
                  - 'test ! -e /run/glowplug/restart'
              periodSeconds: 10
              timeoutSeconds: 60
              failureThreshold: 3
              terminationGracePeriodSeconds: 10
            startupProbe:
              httpGet:
                path: /readyz
                port: 9480
              periodSeconds: 2
              timeoutSeconds: 5
              failureThreshold: 2250
            readinessProbe:
              httpGet:
                path: /readyz
                port: 9480
              periodSeconds: 2
              timeoutSeconds: 5
              failureThreshold: 2
            lifecycle:
              preStop:
                exec:
                  command:
                    - sh
                    - -c
                    - 'rm -f /run/glowplug/kill; touch /run/glowplug/stopping; mute=$?; n=0; while [ -e /run/glowplug/stopping ] && [ $n -lt 302 ]; do [ $n -ne 3 ] || ls /run/glowplug/state.* >/dev/null 2>&1 || { touch /run/glowplug/kill; break; }; touch -c /run/glowplug/stopping; sleep 1; n=$((n+1)); done; if [ $PPID = 0 ] && [ /proc/1/ns/mnt -ef /proc/self/ns/mnt ]; then (while sleep 1; do n=$((n+1)); if [ -e /run/glowplug/kill ] || [ $((n * mute)) -gt 20 ]; then kill -INT 1; kill -KILL -1; fi; done) >/dev/null 2>&1 & fi'
        initContainers:
          - name: glowplug
            image: agent:1
            restartPolicy: Always
            args:
              - agent
              - --config
              - /etc/glowplug/config/agent.json
            env:
              - name: GLOWPLUG_POD_IPS
                valueFrom:
                  fieldRef:
                    fieldPath: status.podIPs
              - name: GLOWPLUG_ENGINE_URL
                value: http://127.0.0.1:8000
              - name: GLOWPLUG_DIR
                value: /run/glowplug
              - name: GLOWPLUG_ORDER_FILE
                value: /etc/glowplug/config/order.json
              - name: GLOWPLUG_SIBLINGS_FILE
                value: /etc/glowplug/config/siblings.json
              - name: GLOWPLUG_POD_UID
                valueFrom:
                  fieldRef:
                    fieldPath: metadata.uid
            ports:
              - name: glowplug
                containerPort: 9480
            lifecycle:
              postStart:
                exec:
                  command:
                    - sh
                    - -c
                    - 'n=1200; until [ -d /run/glowplug/plugin ]; do [ $n -gt 0 ] || exit 1; sleep 0.1; n=$((n-1)); done'
            resources:
              requests:
                cpu: 50m
                memory: 96Mi
              limits:
                memory: 512Mi
            securityContext:
              runAsNonRoot: true
              allowPrivilegeEscalation: false
              readOnlyRootFilesystem: true
              capabilities:
                drop:
                  - ALL
              seccompProfile:
                type: RuntimeDefault
            volumeMounts:
              - name: glowplug
                mountPath: /run/glowplug
              - name: glowplug-config
                mountPath: /etc/glowplug/config
                readOnly: true
            command:
              - sh
              - -c
              - 'trap ''kill $!; wait $!; exit 0'' TERM; while :; do "$0" "$@" & wait $!; sleep 1; done'
              - glowplug
        volumes:
          - name: glowplug
            emptyDir: {}
          - name: glowplug-config
            downwardAPI:
              items:
                - path: agent.json
                  fieldRef:
                    fieldPath: "metadata.annotations['glowplug.dev/agent-config']"
                - path: order.json
                  fieldRef:
                    fieldPath: "metadata.annotations['glowplug.dev/order']"
                - path: siblings.json
                  fieldRef:
                    fieldPath: "metadata.annotations['glowplug.dev/siblings']"
        terminationGracePeriodSeconds: 330
      metadata:
        annotations:
          cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes: glowplug
          glowplug.dev/agent-config: '{}'
          glowplug.dev/injected: '{"containers":{"spec":"vllm"},"undo":{"/metadata":"prune","/metadata/annotations":"prune","/metadata/annotations/cluster-autoscaler.kubernetes.io~1safe-to-evict-local-volumes":"drop","/metadata/annotations/glowplug.dev~1agent-config":"drop","/metadata/annotations/glowplug.dev~1injected":"drop","/metadata/labels":"prune","/metadata/labels/glowplug.dev~1workload":"drop","/spec/containers/vllm/env":"prune","/spec/containers/vllm/env/GLOWPLUG_DIR":"drop","/spec/containers/vllm/env/GLOWPLUG_POD_IPS":"drop","/spec/containers/vllm/env/GLOWPLUG_TERMINATION_LOG":"drop","/spec/containers/vllm/env/PYTHONPATH":"drop","/spec/containers/vllm/lifecycle":"prune","/spec/containers/vllm/lifecycle/preStop":"prune","/spec/containers/vllm/lifecycle/preStop/exec":"prune","/spec/containers/vllm/lifecycle/preStop/exec/command":"drop","/spec/containers/vllm/livenessProbe":"drop","/spec/containers/vllm/readinessProbe":"drop","/spec/containers/vllm/startupProbe":"drop","/spec/containers/vllm/volumeMounts":"prune","/spec/containers/vllm/volumeMounts/glowplug":"drop","/spec/initContainers":"prune","/spec/initContainers/glowplug":"drop","/spec/terminationGracePeriodSeconds":"drop","/spec/volumes":"prune","/spec/volumes/glowplug":"drop","/spec/volumes/glowplug-config":"drop"}}'
        labels:
          glowplug.dev/workload: wide
    workerTemplate:
      spec:
        containers:
          - name: vllm
            image: vllm/vllm-openai:v1
            args: [acme/m, --nnodes=2, --node-rank=1, --headless]
            env:
              - name: GLOWPLUG_DIR
                value: /run/glowplug
              - name: GLOWPLUG_TERMINATION_LOG
                value: /dev/termination-log
              - name: PYTHONPATH
                value: /run/glowplug/plugin
              - name: GLOWPLUG_POD_IPS
                valueFrom:
                  fieldRef:
                    fieldPath: status.podIPs
            volumeMounts:
              - name: glowplug
                mountPath: /run/glowplug
        initContainers:
          - name: glowplug
            image: agent:1
            restartPolicy: Always
            args:
              - agent
              - --config
              - /etc/glowplug/config/agent.json
            env:
              - name: GLOWPLUG_POD_IPS
                valueFrom:
                  fieldRef:
                    fieldPath: status.podIPs
              - name: GLOWPLUG_ENGINE_URL
                value: http://127.0.0.1:8000
              - name: GLOWPLUG_DIR
                value: /run/glowplug
              - name: GLOWPLUG_ORDER_FILE
                value: /etc/glowplug/config/order.json
              - name: GLOWPLUG_SIBLINGS_FILE
                value: /etc/glowplug/config/siblings.json
              - name: GLOWPLUG_POD_UID
                valueFrom:
                  fieldRef:
                    fieldPath: metadata.uid
            ports:
              - name: glowplug
                containerPort: 9480
            lifecycle:
              postStart:
                exec:
                  command:
                    - sh
                    - -c
                    - 'n=1200; until [ -d /run/glowplug/plugin ]; do [ $n -gt 0 ] || exit 1; sleep 0.1; n=$((n-1)); done'
            resources:
              requests:
                cpu: 50m
                memory: 96Mi
              limits:
                memory: 512Mi
            securityContext:
              runAsNonRoot: true
              allowPrivilegeEscalation: false
              readOnlyRootFilesystem: true
              capabilities:
                drop:
                  - ALL
              seccompProfile:
                type: RuntimeDefault
            volumeMounts:
              - name: glowplug
                mountPath: /run/glowplug
              - name: glowplug-config
                mountPath: /etc/glowplug/config
                readOnly: true
            command:
              - sh
              - -c
              - 'trap ''kill $!; wait $!; exit 0'' TERM; while :; do "$0" "$@" & wait $!; sleep 1; done'
              - glowplug
        volumes:
          - name: glowplug
            emptyDir: {}
          - name: glowplug-config
            downwardAPI:
              items:
                - path: agent.json
                  fieldRef:
                    fieldPath: "metadata.annotations['glowplug.dev/agent-config']"
                - path: order.json
                  fieldRef:
                    fieldPath: "metadata.annotations['glowplug.dev/order']"
                - path: siblings.json
                  fieldRef:
                    fieldPath: "metadata.annotations['glowplug.dev/siblings']"
      metadata:
        annotations:
          cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes: glowplug
          glowplug.dev/agent-config: '{"observeOnly":true}'
          glowplug.dev/injected: '{"containers":{"spec":"vllm"},"undo":{"/metadata":"prune","/metadata/annotations":"prune","/metadata/annotations/cluster-autoscaler.kubernetes.io~1safe-to-evict-local-volumes":"drop","/metadata/annotations/glowplug.dev~1agent-config":"drop","/metadata/annotations/glowplug.dev~1injected":"drop","/metadata/labels":"prune","/metadata/labels/glowplug.dev~1workload":"drop","/spec/containers/vllm/env":"prune","/spec/containers/vllm/env/GLOWPLUG_DIR":"drop","/spec/containers/vllm/env/GLOWPLUG_POD_IPS":"drop","/spec/containers/vllm/env/GLOWPLUG_TERMINATION_LOG":"drop","/spec/containers/vllm/env/PYTHONPATH":"drop","/spec/containers/vllm/volumeMounts":"prune","/spec/containers/vllm/volumeMounts/glowplug":"drop","/spec/initContainers":"prune","/spec/initContainers/glowplug":"drop","/spec/volumes":"prune","/spec/volumes/glowplug":"drop","/spec/volumes/glowplug-config":"drop"}}'
        labels:
          glowplug.dev/workload: wide
