{{/* A role's `env` and `envFrom`. Takes (list $ ROLE). */}}
{{- define "toolcell.environment" -}}
{{- $root := first . -}}
{{- $role := last . -}}
{{- $values := $root.Values -}}
{{- $name := include "toolcell.name" $root -}}

{{- $env := dict "HOME" "/data" "TOOLCELL_HOME" "/data" -}}
{{- $redisSecret := $values.redis.existingSecret | default (printf "%s-redis" $name) -}}
{{- $_ := set $env "TOOLCELL_REDIS_URL" (dict "secretKeyRef" (dict "name" $redisSecret "key" "url")) -}}
{{- $_ := set $env "TOOLCELL_STORE" ($values.store.url | default "/store/toolcell") -}}
{{- with $values.jaeger.url }}{{ $_ := set $env "TOOLCELL_JAEGER_URL" . }}{{ end -}}
{{- if $values.jaeger.trial.enabled -}}
{{- $_ := set $env "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT" (printf "http://%s-jaeger:4318/v1/traces" $name) -}}
{{- end -}}
{{- if and (eq $role "api") $values.api.tokenFileSecret -}}
{{- $_ := set $env "TOOLCELL_CONFIG" "/tokens/tokens.toml" -}}
{{- end -}}
{{- if eq $role "worker" -}}
{{- $_ := set $env "DOCKER_HOST" "unix:///run/engine/docker.sock" -}}
{{- /* Docker reports the node's memory, and not its container's limit. toolcell's MB is a MiB. */ -}}
{{- $_ := set $env "TOOLCELL_ENGINE_MEMORY" (printf "%sMB" (include "toolcell.mebibytes" $values.worker.engine.memory)) -}}
{{- end -}}
{{- range $setting, $value := $values.settings -}}
{{- if kindIs "slice" $value }}{{ $value = join "," $value }}{{ end -}}
{{- $_ := set $env (printf "TOOLCELL_%s" (upper $setting)) (kindIs "string" $value | ternary $value (toJson $value)) -}}
{{- end -}}
{{- range list $values.env (get $values $role).env -}}
{{- range $variable, $value := . }}{{ $_ := set $env $variable $value }}{{ end -}}
{{- end -}}

env:
  {{- if ne $role "api" }}
  - name: POD_IP
    valueFrom: {fieldRef: {fieldPath: status.podIP}}
  {{- end }}
  {{- range $variable, $value := $env }}
  - name: {{ quote $variable }}
    {{- if kindIs "map" $value }}
    valueFrom: {{ toJson $value }}
    {{- else }}
    {{- /* Kubernetes would read $(NAME) as another variable, and $$ as $. */}}
    value: {{ kindIs "string" $value | ternary $value (toJson $value) | replace "$" "$$" | toJson }}
    {{- end }}
  {{- end }}
{{- /* With its prefix, a key in a Secret can only be a token, or only a tool's secret. */}}
{{- $prefixes := dict "api" "TOOLCELL_API_TOKENS__" "worker" "TOOLCELL_SECRET_" }}
{{- $own := include "toolcell.secrets" $root | fromYaml }}
envFrom:
  {{- range $part := list "store" $role }}
  {{- range compact (list (get $values $part).existingSecret (empty (get $own $part) | ternary "" (printf "%s-%s" $name $part))) }}
  - secretRef: {name: {{ quote . }}}
    {{- with get $prefixes $part }}
    prefix: {{ . }}
    {{- end }}
  {{- end }}
  {{- end }}
{{- end -}}
