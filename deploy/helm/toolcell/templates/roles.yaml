{{- include "toolcell.checks" . }}
{{- $name := include "toolcell.name" . }}
{{- $secrets := include "toolcell.secrets" . | fromYaml }}
{{- $claim := .Values.store.trial.enabled | ternary (printf "%s-store" $name) .Values.store.existingClaim }}
{{- $drainSeconds := dig "drain_seconds" 30 .Values.settings | ceil | int }}
{{- /* Beyond the drain: the preStop hook and a last exchange with Redis. A worker may also spend 120 s on saving its sessions, and then its engine has to stop. */}}
{{- $marginSeconds := dict "api" 20 "orchestrator" 20 "worker" 160 }}

{{- range $role := list "api" "orchestrator" "worker" }}
{{- $own := get $.Values $role }}
{{- $component := list $ $role }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "toolcell.metadata" $component | nindent 2 }}
  annotations: {{ toJson $own.serviceAccountAnnotations }}
automountServiceAccountToken: false
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "toolcell.metadata" $component | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "toolcell.selector" $component | nindent 6 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "toolcell.metadata" $component | nindent 2 }}
spec:
  {{- if not (dig "autoscaling" "enabled" false $own) }}
  replicas: {{ int $own.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  selector:
    matchLabels:
      {{- include "toolcell.selector" $component | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "toolcell.selector" $component | nindent 8 }}
      annotations:
        # So that a changed secret replaces the pods that hold it.
        checksum/secrets: {{ pick $secrets "redis" "store" $role | toJson | sha256sum }}
        {{- with $own.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      {{- include "toolcell.pod" $ | nindent 6 }}
      serviceAccountName: {{ $name }}-{{ $role }}
      terminationGracePeriodSeconds: {{ add $drainSeconds (get $marginSeconds $role) }}
      nodeSelector: {{ toJson $own.nodeSelector }}
      tolerations: {{ toJson $own.tolerations }}
      {{- with $own.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- if $.Values.store.trial.enabled }}
      affinity:
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  {{- include "toolcell.releaseSelector" $ | nindent 18 }}
                matchExpressions:
                  - {key: app.kubernetes.io/component, operator: In, values: [api, orchestrator, worker]}
      {{- else }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "toolcell.selector" $component | nindent 14 }}
      {{- end }}
      initContainers:
        {{- if eq $role "worker" }}
        {{- include "toolcell.engine" $ | nindent 8 }}
        {{- end }}
        {{- if $.Values.redis.trial.enabled }}
        # A role that finds no Redis exits, and Kubernetes would be slow to start it again.
        - name: wait-for-redis
          image: {{ quote $.Values.redis.trial.image }}
          imagePullPolicy: {{ $.Values.imagePullPolicy }}
          command: [sh, -c, "trap exit TERM; until redis-cli -h {{ $name }}-redis ping 2>&1 | grep -q NOAUTH; do sleep 1; done"]
          {{- include "toolcell.unprivileged" $ | nindent 10 }}
          resources: {{ toJson $own.resources }}
        {{- end }}
      containers:
        - name: {{ $role }}
          image: {{ quote $.Values.image }}
          imagePullPolicy: {{ $.Values.imagePullPolicy }}
          {{- if eq $role "api" }}
          args: [serve, --host=0.0.0.0, --port=8700]
          ports: [{name: http, containerPort: 8700}]
          {{- else }}
          {{- /* A worker's own default would follow the node's cores. */}}
          {{- $slots := $own.concurrency | default (max 8 (mulf 2 $.Values.worker.engine.cpu | ceil)) }}
          args: [{{ $role }}, --concurrency={{ int $slots }}, "--probe-host=$(POD_IP)", --probe-port=8701]
          ports: [{name: http, containerPort: 8701}]
          {{- end }}
          {{- include "toolcell.environment" $component | nindent 10 }}
          {{- include "toolcell.unprivileged" $ | nindent 10 }}
          resources: {{ toJson $own.resources }}
          {{- /* Liveness never asks Redis, so that its outage restarts nothing. */}}
          {{- $live := eq $role "api" | ternary "/" "/live" }}
          startupProbe:
            httpGet: {path: {{ $live }}, port: http}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: {{ $live }}, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 3
            terminationGracePeriodSeconds: 10  # What has hung will not drain.
          readinessProbe:
            httpGet: {path: {{ eq $role "api" | ternary "/health" "/ready" }}, port: http}
            periodSeconds: 3
            timeoutSeconds: 5
            failureThreshold: 3
          # Services stop sending to the pod meanwhile, and a process that has just begun gets ready for SIGTERM.
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: home, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            {{- if $claim }}
            - {name: store, mountPath: /store}
            {{- end }}
            {{- if eq $role "worker" }}
            - {name: engine-socket, mountPath: /run/engine}
            {{- end }}
            {{- if $own.tokenFileSecret }}
            - {name: tokens, mountPath: /tokens, readOnly: true}
            {{- end }}
            {{- range $own.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: home, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        {{- with $claim }}
        - {name: store, persistentVolumeClaim: {claimName: {{ quote . }}}}
        {{- end }}
        {{- if eq $role "worker" }}
        - {name: engine-socket, emptyDir: {}}
        - {name: engine-data, emptyDir: {sizeLimit: {{ $own.engine.storage }}}}
        {{- with $own.engine.preload }}
        - {{ merge (dict "name" "preload") . | toJson }}
        {{- end }}
        {{- end }}
        {{- with $own.tokenFileSecret }}
        - {name: tokens, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- range $own.volumes }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
