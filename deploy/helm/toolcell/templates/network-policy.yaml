{{- define "toolcell.peer" -}}
{podSelector: {matchLabels: {{ include "toolcell.selector" . | fromYaml | toJson }}}}
{{- end -}}

{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
{{- $roles := list "api" "orchestrator" "worker" }}
{{- /* The port that roles use, of each part that the chart brings for a trial. */}}
{{- $trials := dict }}
{{- if .Values.redis.trial.enabled }}{{ $_ := set $trials "redis" 6379 }}{{ end }}
{{- if .Values.jaeger.trial.enabled }}{{ $_ := set $trials "jaeger" 4318 }}{{ end }}
{{- $callers := dict "api" $policy.apiFrom }}
{{- if or .Values.orchestrator.autoscaling.enabled .Values.worker.autoscaling.enabled }}
{{- $_ := set $callers "orchestrator" $policy.scalerFrom }}
{{- end }}

{{- range $role := $roles }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "toolcell.metadata" (list $ $role) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "toolcell.selector" (list $ $role) | nindent 6 }}
  policyTypes: [Ingress, Egress]
  {{- /* A rule with no peers would admit everyone. */}}
  {{- with get $callers $role }}
  ingress:
    - from: {{ toJson . }}
      ports: [{port: {{ eq $role "api" | ternary 8700 8701 }}}]
  {{- end }}
  egress:
    # To any address, since clusters keep their DNS in different places.
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- range $part, $port := $trials }}
    - to: [{{ include "toolcell.peer" (list $ $part) }}]
      ports: [{port: {{ $port }}}]
    {{- end }}
    {{- if and $policy.internet (or (ne $role "api") $.Values.store.url) }}
    # Not the cluster, its network, or a cloud's metadata service.
    - to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 100.64.0.0/10, 168.63.129.16/32, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]
    {{- end }}
    {{- range concat $policy.egress.all (get $policy.egress $role | default list) }}
    - {{ toJson . }}
    {{- end }}
{{- end }}

{{- range $part, $port := $trials }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "toolcell.metadata" (list $ $part) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "toolcell.selector" (list $ $part) | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        {{- range $roles }}
        - {{ include "toolcell.peer" (list $ .) }}
        {{- end }}
      ports: [{port: {{ $port }}}]
{{- end }}
{{- end }}
