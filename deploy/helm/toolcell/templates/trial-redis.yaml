{{- $redis := .Values.redis.trial }}
{{- if $redis.enabled }}
{{- $name := include "toolcell.name" . }}
{{- $component := list . "redis" }}
apiVersion: v1
kind: Service
metadata:
  {{- include "toolcell.metadata" $component | nindent 2 }}
spec:
  ports: [{name: redis, port: 6379}]
  selector:
    {{- include "toolcell.selector" $component | nindent 4 }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "toolcell.metadata" $component | nindent 2 }}
spec:
  serviceName: {{ $name }}-redis
  replicas: 1
  selector:
    matchLabels:
      {{- include "toolcell.selector" $component | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "toolcell.selector" $component | nindent 8 }}
      annotations:
        checksum/secrets: {{ sha256sum $redis.password }}
    spec:
      {{- include "toolcell.pod" . | nindent 6 }}
      containers:
        - name: redis
          image: {{ quote $redis.image }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          command: [redis-server]
          # An accepted job is never lost only if Redis keeps every write that it acknowledges.
          # No snapshot is made, so deleted data is gone from the volume once the log is rewritten.
          args: [
            --dir, /data, --appendonly, "yes", --appendfsync, always, --save, "",
            --maxmemory, {{ div (include "toolcell.mebibytes" $redis.memory) 2 }}mb, --maxmemory-policy, noeviction,
            --requirepass, "$(REDISCLI_AUTH)"
          ]
          env:
            - name: REDISCLI_AUTH
              valueFrom: {secretKeyRef: {name: {{ $name }}-redis, key: password}}
          ports: [{name: redis, containerPort: 6379}]
          {{- include "toolcell.unprivileged" . | nindent 10 }}
          resources:
            requests: {cpu: 100m, memory: {{ $redis.memory }}}
            limits: {memory: {{ $redis.memory }}}
          readinessProbe:
            exec: {command: [sh, -c, "redis-cli ping | grep -q PONG"]}
            periodSeconds: 2
            timeoutSeconds: 10
          volumeMounts: [{name: ledger, mountPath: /data}]
  volumeClaimTemplates:
    - metadata: {name: ledger}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $redis.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources: {requests: {storage: {{ $redis.storage }}}}
{{- end }}
