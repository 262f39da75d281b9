{{/* Templates that take a list are given the root and a component's name: (list $ "worker"). */}}

{{/* The start of every object's name. It leaves room for the longest ending that Kubernetes adds. */}}
{{- define "toolcell.name" -}}
{{- $name := ternary .Release.Name (printf "%s-toolcell" .Release.Name) (contains "toolcell" .Release.Name) -}}
{{- if gt (len $name) 40 -}}
{{- $name = printf "%s-%s" (trunc 33 $name) (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- $name -}}
{{- end -}}

{{- define "toolcell.releaseSelector" -}}
app.kubernetes.io/name: toolcell
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "toolcell.selector" -}}
{{ include "toolcell.releaseSelector" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "toolcell.metadata" -}}
{{- $root := first . -}}
name: {{ include "toolcell.name" $root }}-{{ last . }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "toolcell.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end -}}

{{/* What every pod's spec has. Takes the root. */}}
{{- define "toolcell.pod" -}}
automountServiceAccountToken: false
# They would add variables such as TOOLCELL_REDIS_PORT, which toolcell refuses as misspelt settings.
enableServiceLinks: false
{{- with .Values.imagePullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
securityContext:
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
{{- end -}}

{{/* For every container but the engine. */}}
{{- define "toolcell.unprivileged" -}}
securityContext:
  runAsNonRoot: true
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end -}}

{{/* "8Gi" or "512Mi", as a number of MiB. */}}
{{- define "toolcell.mebibytes" -}}
{{- mul (regexFind "^[0-9]+" . | atoi) (ternary 1024 1 (hasSuffix "Gi" .)) -}}
{{- end -}}

{{/* The Secrets that the chart makes, as YAML: for each component, its keys and values. */}}
{{- define "toolcell.secrets" -}}
{{- $redis := dict -}}
{{- with .Values.redis.url }}{{ $redis = dict "url" . }}{{ end -}}
{{- if .Values.redis.trial.enabled -}}
{{- $password := .Values.redis.trial.password -}}
{{- $url := printf "redis://:%s@%s-redis:6379/0" $password (include "toolcell.name" .) -}}
{{- $redis = dict "url" $url "password" $password -}}
{{- end -}}
redis: {{ toJson $redis }}
store: {{ toJson .Values.store.secrets }}
api: {{ toJson .Values.api.tokens }}
orchestrator: {{ toJson .Values.orchestrator.secrets }}
worker: {{ toJson .Values.worker.secrets }}
{{- end -}}
