{{- $component := list . "api" }}
# Only within the cluster, since the API speaks plain HTTP.
apiVersion: v1
kind: Service
metadata:
  {{- include "toolcell.metadata" $component | nindent 2 }}
spec:
  ports: [{name: http, port: 8700, targetPort: http}]
  selector:
    {{- include "toolcell.selector" $component | nindent 4 }}
{{- with .Values.api.ingress }}
{{- if .enabled }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "toolcell.metadata" $component | nindent 2 }}
  annotations: {{ toJson .annotations }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  tls: [{hosts: [{{ quote .host }}], secretName: {{ quote .tlsSecret }}}]
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ include "toolcell.name" $ }}-api, port: {name: http}}
{{- end }}
{{- end }}
