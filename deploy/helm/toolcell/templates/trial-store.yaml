{{- $store := .Values.store.trial }}
{{- if $store.enabled }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "toolcell.metadata" (list . "store") | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep  # As Redis's volume is kept, which points to these files.
spec:
  accessModes: [ReadWriteOnce]
  {{- with $store.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources: {requests: {storage: {{ $store.storage }}}}
{{- end }}
