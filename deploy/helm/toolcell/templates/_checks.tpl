{{/* Refuses values that would lose data, leak a secret or never work. All the faults are told at once. */}}
{{- define "toolcell.checks" -}}
{{- $faults := list -}}
{{- $redis := .Values.redis -}}
{{- $store := .Values.store -}}
{{- $policy := .Values.networkPolicy -}}
{{- $engine := .Values.worker.engine -}}

{{- if not .Values.image -}}
{{- $faults = append $faults "Set `image`: build toolcell's Dockerfile, and push it where the cluster can pull it." -}}
{{- end -}}

{{- if ne 1 (list $redis.url $redis.existingSecret $redis.trial.enabled | compact | len) -}}
{{- $faults = append $faults "Set exactly one of `redis.url`, `redis.existingSecret` and `redis.trial.enabled`." -}}
{{- end -}}
{{- if and $redis.url (not (regexMatch `^rediss?(\+sentinel)?://` $redis.url)) -}}
{{- $faults = append $faults "`redis.url` must begin with redis://, rediss://, redis+sentinel:// or rediss+sentinel://." -}}
{{- else if and $redis.url (not (regexMatch `://[^/@:]*:[^/@]+@|[?&](password|ssl_certfile)=[^&]` $redis.url)) -}}
{{- $faults = append $faults "`redis.url` has no password, and whoever reaches Redis can run any tool. Write it as redis://:PASSWORD@HOST, with any / or @ in the password percent-encoded." -}}
{{- end -}}
{{- if and $redis.trial.enabled (not (regexMatch "^[A-Za-z0-9]{16,}$" $redis.trial.password)) -}}
{{- $faults = append $faults "Set `redis.trial.password` to 16 or more letters and digits. `openssl rand -hex 24` makes one." -}}
{{- end -}}

{{- if ne 1 (list $store.url $store.existingClaim $store.trial.enabled | compact | len) -}}
{{- $faults = append $faults "Set exactly one of `store.url`, `store.existingClaim` and `store.trial.enabled`. All pods need the same store, and it must outlast them." -}}
{{- end -}}
{{- if and $store.url (not (regexMatch `^(s3|gs|az)://[^@?]+$` $store.url)) -}}
{{- $faults = append $faults "`store.url` must begin with s3://, gs:// or az://, and hold no login. A folder in a pod is lost with the pod: for a volume, set `store.existingClaim`." -}}
{{- end -}}
{{- $selectors := list (toJson .Values.api.nodeSelector) (toJson .Values.orchestrator.nodeSelector) (toJson .Values.worker.nodeSelector) -}}
{{- if and $store.trial.enabled (ne 1 (uniq $selectors | len)) -}}
{{- $faults = append $faults "With `store.trial`, all pods run on one node. Give the three roles the same `nodeSelector`, or use a store of your own." -}}
{{- end -}}

{{- if not (or .Values.api.tokens .Values.api.existingSecret .Values.api.tokenFileSecret) -}}
{{- $faults = append $faults "Set `api.tokens.default`, `api.existingSecret` or `api.tokenFileSecret`. `openssl rand -hex 24` makes a token." -}}
{{- end -}}
{{- range $tenant, $token := .Values.api.tokens -}}
{{- if not (regexMatch "^[!-~]{16,512}$" $token) -}}
{{- $faults = append $faults (printf "`api.tokens.%s` must be 16 to 512 ASCII characters, with no space." $tenant) -}}
{{- end -}}
{{- end -}}
{{- if ne (len .Values.api.tokens) (values .Values.api.tokens | uniq | len) -}}
{{- $faults = append $faults "Two of `api.tokens` are the same. Give each tenant its own." -}}
{{- end -}}
{{- with .Values.api.ingress -}}
{{- if and .enabled (not (and .host .tlsSecret)) -}}
{{- $faults = append $faults "Set `api.ingress.host` and `api.ingress.tlsSecret`. Without TLS, tokens would cross the network in the clear." -}}
{{- end -}}
{{- if and .enabled $policy.enabled (eq (toJson $policy.apiFrom) `[{"podSelector":{}}]`) -}}
{{- $faults = append $faults "Name the ingress controller's pods in `networkPolicy.apiFrom`, or they cannot reach the API." -}}
{{- end -}}
{{- end -}}

{{- $named := list $store.existingSecret .Values.api.existingSecret .Values.api.tokenFileSecret .Values.orchestrator.existingSecret .Values.worker.existingSecret | compact -}}
{{- if or (ne (len $named) (uniq $named | len)) (has $redis.existingSecret $named) -}}
{{- $faults = append $faults "One Secret is named in two values, so one role would get another's keys. Give each a Secret of its own." -}}
{{- end -}}

{{- /* The value that each of these belongs in. */ -}}
{{- $places := dict
  "^TOOLCELL_REDIS_URL$" "redis.url"
  "^TOOLCELL_STORE$" "store.url"
  "^TOOLCELL_API_TOKENS" "api.tokens"
  "^TOOLCELL_NAMED_TOKENS" "api.tokenFileSecret"
  "^TOOLCELL_SECRET_" "worker.secrets"
  "^TOOLCELL_ENGINE_MEMORY$" "worker.engine.memory"
  "^TOOLCELL_CPUS$" "settings.cpus"
  "^TOOLCELL_DRAIN_SECONDS$" "settings.drain_seconds"
  "^TOOLCELL_HOME$|^DOCKER_HOST$" ""
  "_API_KEY$" "orchestrator.secrets" -}}
{{- $given := dict
  "env" .Values.env "settings" .Values.settings "store.secrets" $store.secrets "api.env" .Values.api.env
  "orchestrator.env" .Values.orchestrator.env "orchestrator.secrets" .Values.orchestrator.secrets "worker.env" .Values.worker.env -}}
{{- range $table, $entries := $given -}}
{{- range $key, $value := $entries -}}
{{- $variable := eq $table "settings" | ternary (printf "TOOLCELL_%s" (upper $key)) $key -}}
{{- $isKeyFromSecret := and (eq $table "orchestrator.env") (kindIs "map" $value) (hasSuffix "_API_KEY" $key) (not (hasPrefix "TOOLCELL_" $key)) -}}
{{- if not (or $isKeyFromSecret (hasPrefix "TOOLCELL_SECRET_HOSTS" $variable)) -}}
{{- range $pattern, $place := $places -}}
{{- if and (regexMatch $pattern $variable) (not (has $place (list $table (printf "%s.%s" $table $key)))) -}}
{{- $remedy := empty $place | ternary "The chart sets it." (printf "Use `%s`." $place) -}}
{{- $faults = append $faults (printf "`%s.%s` cannot be set there. %s" $table $key $remedy) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- range $key, $_ := .Values.worker.secrets -}}
{{- if regexMatch "^(TOOLCELL_SECRET_|HOSTS$|HOSTS__)" $key -}}
{{- $faults = append $faults (printf "`worker.secrets.%s` must be the bare name that tools ask for, and not HOSTS." $key) -}}
{{- end -}}
{{- end -}}

{{- if lt (include "toolcell.mebibytes" $engine.memory | int) 1024 -}}
{{- $faults = append $faults "`worker.engine.memory` must be at least 1Gi." -}}
{{- end -}}
{{- if lt (float64 $engine.cpu) (dig "cpus" 1 .Values.settings | float64) -}}
{{- $faults = append $faults "`worker.engine.cpu` is less than one sandbox's `settings.cpus`, which is 1 unless set. No sandbox could start." -}}
{{- end -}}
{{- if lt (float64 $engine.cpu) (float64 $engine.cpuRequest) -}}
{{- $faults = append $faults "`worker.engine.cpuRequest` is more than its limit, `worker.engine.cpu`." -}}
{{- end -}}
{{- range $engine.args -}}
{{- if regexMatch "^(-H|--host)" . -}}
{{- $faults = append $faults "`worker.engine.args` cannot add a --host: whoever reaches the engine is root on its node." -}}
{{- end -}}
{{- end -}}

{{- range $role := list "orchestrator" "worker" -}}
{{- $own := get $.Values $role -}}
{{- if and $own.autoscaling.enabled (or (lt (int $own.replicas) 1) (lt (int $own.autoscaling.maxReplicas) (int $own.replicas))) -}}
{{- $faults = append $faults (printf "With autoscaling, `%s.replicas` must be from 1 to `%s.autoscaling.maxReplicas`." $role $role) -}}
{{- end -}}
{{- if and $own.autoscaling.enabled (not ($.Capabilities.APIVersions.Has "keda.sh/v1alpha1")) -}}
{{- $faults = append $faults (printf "`%s.autoscaling` needs KEDA in the cluster. Give `helm template` the option --api-versions keda.sh/v1alpha1." $role) -}}
{{- end -}}
{{- end -}}

{{- if and $policy.enabled (or $redis.url $redis.existingSecret) (not $policy.egress.all) -}}
{{- $faults = append $faults "Add a rule for Redis to `networkPolicy.egress.all`, such as {ports: [{port: 6379}, {port: 26379}]}, or no role can reach it." -}}
{{- end -}}
{{- if and .Values.jaeger.trial.enabled (not $policy.enabled) -}}
{{- $faults = append $faults "`jaeger.trial` has no login, so it needs `networkPolicy.enabled`. Any pod could read every tenant's traces." -}}
{{- end -}}

{{- if $faults -}}
{{- fail (printf "\n\ntoolcell cannot be installed with these values (see docs/kubernetes.md):\n- %s" (join "\n- " $faults)) -}}
{{- end -}}
{{- end -}}
