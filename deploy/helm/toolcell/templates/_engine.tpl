{{/* The init containers that give a worker its own Docker engine. Takes the root. */}}
{{- define "toolcell.engine" -}}
{{- $engine := .Values.worker.engine -}}
# As a sidecar it is stopped only after the worker has ended, which needs it to save its sessions.
- name: engine
  restartPolicy: Always
  image: {{ quote $engine.image }}
  imagePullPolicy: {{ .Values.imagePullPolicy }}
  command:
    - sh
    - -c
    - |
      {{- .Files.Get "files/start-engine.sh" | trim | replace "$" "$$" | nindent 6 }}
    - start-engine
  args: {{ concat (list "--host=unix:///run/engine/docker.sock" "--group=10001") $engine.args | toJson }}
  env: &engineEnv
    - {name: DOCKER_HOST, value: "unix:///run/engine/docker.sock"}
  securityContext: {privileged: true, runAsUser: 0, runAsGroup: 0}
  resources:
    requests:
      memory: {{ $engine.memory }}
      cpu: {{ $engine.cpuRequest }}
      ephemeral-storage: {{ $engine.storage }}
    limits:
      memory: {{ $engine.memory }}
      cpu: {{ $engine.cpu }}
  startupProbe:
    exec: {command: [docker, version]}
    periodSeconds: 1
    timeoutSeconds: 10
    failureThreshold: 180
  # Patient, since the probe shares its cores with the sandboxes, and a restart ends them all.
  livenessProbe:
    exec: {command: [docker, version]}
    periodSeconds: 30
    timeoutSeconds: 25
    failureThreshold: 4
  volumeMounts:
    - &engineSocket {name: engine-socket, mountPath: /run/engine}
    - {name: engine-data, mountPath: /var/lib/docker}
{{- if $engine.preload }}
- name: preload
  image: {{ quote $engine.image }}
  imagePullPolicy: {{ .Values.imagePullPolicy }}
  command: [sh, -ec, 'for archive in /preload/*.tar; do docker load --quiet --input "$archive"; done']
  env: *engineEnv
  {{- include "toolcell.unprivileged" . | nindent 2 }}
  resources: {{ toJson .Values.worker.resources }}
  volumeMounts:
    - *engineSocket
    - {name: preload, mountPath: /preload, readOnly: true}
{{- end }}
{{- end -}}
