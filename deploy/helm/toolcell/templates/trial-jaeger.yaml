{{- $jaeger := .Values.jaeger.trial }}
{{- if $jaeger.enabled }}
{{- $component := list . "jaeger" }}
apiVersion: v1
kind: Service
metadata:
  {{- include "toolcell.metadata" $component | nindent 2 }}
spec:
  ports: [{name: otlp, port: 4318}, {name: http, port: 16686}]
  selector:
    {{- include "toolcell.selector" $component | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "toolcell.metadata" $component | nindent 2 }}
spec:
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "toolcell.selector" $component | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "toolcell.selector" $component | nindent 8 }}
    spec:
      {{- include "toolcell.pod" . | nindent 6 }}
      containers:
        - name: jaeger
          image: {{ quote $jaeger.image }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          ports: [{name: otlp, containerPort: 4318}, {name: http, containerPort: 16686}]
          {{- include "toolcell.unprivileged" . | nindent 10 }}
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {memory: {{ $jaeger.memory }}}
          readinessProbe:
            httpGet: {path: /, port: http}
            periodSeconds: 3
            timeoutSeconds: 5
{{- end }}
