{{- $name := include "toolcell.name" . }}
{{- $queues := dict "orchestrator" (list "steps") "worker" (list "plain" "secrets" "network" "network-secrets" "loads") }}
{{- if or .Values.orchestrator.autoscaling.enabled .Values.worker.autoscaling.enabled }}
# Any orchestrator tells the ages of all the queues, so the scaler needs no token and no login to Redis.
apiVersion: v1
kind: Service
metadata:
  {{- include "toolcell.metadata" (list . "queues") | nindent 2 }}
spec:
  ports: [{name: http, port: 8701, targetPort: http}]
  selector:
    {{- include "toolcell.selector" (list . "orchestrator") | nindent 4 }}
{{- end }}

{{- range $role, $served := $queues }}
{{- $own := get $.Values $role }}
{{- if $own.autoscaling.enabled }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "toolcell.metadata" (list $ $role) | nindent 2 }}
spec:
  scaleTargetRef: {name: {{ $name }}-{{ $role }}}
  minReplicaCount: {{ int $own.replicas }}
  maxReplicaCount: {{ int $own.autoscaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      # The age goes on rising while new pods start, and is 0 whenever there are enough. So go in steps.
      behavior:
        scaleUp:
          policies: [{type: Percent, value: 100, periodSeconds: 60}]
        scaleDown:
          stabilizationWindowSeconds: 600
          policies: [{type: Pods, value: 1, periodSeconds: 300}]
  triggers:
    {{- range $served }}
    - type: metrics-api
      metricType: Value
      metadata:
        url: http://{{ $name }}-queues.{{ $.Release.Namespace }}.svc:8701/queues
        valueLocation: {{ . }}.oldest_seconds
        targetValue: {{ quote $own.autoscaling.queueAgeSeconds }}
    {{- end }}
{{- end }}
{{- end }}
