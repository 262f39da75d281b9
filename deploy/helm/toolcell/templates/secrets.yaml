{{- range $component, $secrets := include "toolcell.secrets" . | fromYaml }}
{{- if $secrets }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "toolcell.metadata" (list $ $component) | nindent 2 }}
data:
  {{- range $key, $value := $secrets }}
  {{ quote $key }}: {{ b64enc $value | quote }}
  {{- end }}
{{- end }}
{{- end }}
