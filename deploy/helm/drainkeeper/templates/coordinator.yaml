{{- $roots := .Values.istio.roots | default dict }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: drainkeeper
  namespace: {{ .Release.Namespace }}
  labels: {{- include "drainkeeper.labels" . | nindent 4 }}
spec:
  replicas: {{ if .Values.ha.enabled }}{{ .Values.ha.replicas }}{{ else }}1{{ end }}
  {{- if and .Values.persistence.enabled (not .Values.ha.enabled) }}
  strategy: { type: Recreate }
  {{- else }}
  strategy: { type: RollingUpdate, rollingUpdate: { maxUnavailable: 0, maxSurge: 1 } }
  {{- end }}
  selector:
    matchLabels: {{- include "drainkeeper.coordinator" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "drainkeeper.coordinator" . | nindent 8 }}
        {{- include "drainkeeper.outsideMesh" . | nindent 8 }}
      annotations: {{ include "drainkeeper.podAnnotations" . }}
    spec:
      serviceAccountName: drainkeeper
      {{- include "drainkeeper.placement" . | nindent 6 }}
      {{- if .Values.ha.enabled }}
      {{- include "drainkeeper.spread" (include "drainkeeper.coordinator" .) | nindent 6 }}
      {{- else if and .Values.persistence.enabled (not (include "drainkeeper.isOpenShift" .)) }}
      securityContext: { fsGroup: 65532 }
      {{- end }}
      containers:
        - name: coordinator
          image: {{ include "drainkeeper.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            {{- if not .Values.ha.enabled }}
            - --state-dir=/state
            {{- else if .Values.valkey.url }}
            - {{ printf "--store=%s" .Values.valkey.url | quote }}
            {{- else }}
            - --store=redis://drainkeeper-valkey.{{ .Release.Namespace }}.svc:6379
            - --bundled-store
            {{- end }}
            - {{ printf "--settle=%v" .Values.settle | quote }}
            - {{ printf "--max-drain-ceiling=%v" .Values.maxDrainCeiling | quote }}
            {{- if not .Values.cache.enabled }}
            - --no-cache
            {{- end }}
            - --max-sessions={{ int64 .Values.maxSessions }}
            - --max-streams={{ int64 .Values.maxStreams }}
            - {{ printf "--cluster-domain=%s" .Values.clusterDomain | quote }}
            - {{ printf "--hook-image=%s" (include "drainkeeper.image" .) | quote }}
            - --hook-pull-policy={{ .Values.image.pullPolicy }}
            {{- range .Values.webhook.imagePullSecrets }}
            - {{ printf "--hook-pull-secret=%s" .name | quote }}
            {{- end }}
            - --webhook-port={{ include "drainkeeper.webhookPort" . }}
            {{- if .Values.istio.enabled }}
            {{- with $roots.configMap }}
            - {{ printf "--istio-roots-config-map=%s" . | quote }}
            {{- end }}
            {{- if $roots.volume }}
            - {{ printf "--istio-roots-file=/mesh-roots/%s" ($roots.file | default "root-cert.pem") | quote }}
            {{- end }}
            - {{ printf "--istio-root-namespace=%s" .Values.istio.rootNamespace | quote }}
            {{- if .Values.istio.ambient }}
            - --istio-ambient
            {{- end }}
            {{- range .Values.istio.namespaces }}
            - {{ printf "--istio-namespaces=%v" . | quote }}
            {{- end }}
            {{- else }}
            - --no-istio
            {{- end }}
            {{- if .Values.plainEnvoy.enabled }}
            - --plain-envoy
            {{- end }}
          env:
            - { name: RUST_LOG, value: {{ quote .Values.logLevel }} }
            {{- with .Values.valkey.passwordSecret }}
            - name: DRAINKEEPER_STORE_PASSWORD
              valueFrom: { secretKeyRef: { name: {{ quote . }}, key: password } }
            - name: DRAINKEEPER_SENTINEL_PASSWORD
              valueFrom: { secretKeyRef: { name: {{ quote . }}, key: sentinel-password, optional: true } }
            {{- end }}
            {{- if .Values.valkey.caSecret }}
            - { name: SSL_CERT_FILE, value: /valkey/ca.crt }
            {{- end }}
          ports:
            - { name: webhook, containerPort: {{ include "drainkeeper.webhookPort" . }} }
            - { name: mesh, containerPort: 7443 }
            - { name: metrics, containerPort: 9090 }
            {{- if .Values.plainEnvoy.enabled }}
            - { name: xds, containerPort: 7071 }
            {{- end }}
          {{- include "drainkeeper.probes" . | nindent 10 }}
          resources: {{ include "drainkeeper.coordinator.resources" . }}
          {{- include "drainkeeper.restricted" . | nindent 10 }}
      {{- if or (not .Values.ha.enabled) .Values.valkey.caSecret $roots.volume }}
          volumeMounts:
            {{- if not .Values.ha.enabled }}
            - { name: state, mountPath: /state }
            {{- else if .Values.valkey.caSecret }}
            - { name: valkey, mountPath: /valkey, readOnly: true }
            {{- end }}
            {{- if $roots.volume }}
            - { name: mesh-roots, mountPath: /mesh-roots, readOnly: true }
            {{- end }}
      volumes:
        {{- if not .Values.ha.enabled }}
        - name: state
          {{- if .Values.persistence.enabled }}
          persistentVolumeClaim: { claimName: drainkeeper }
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- else if .Values.valkey.caSecret }}
        - name: valkey
          secret: { secretName: {{ quote .Values.valkey.caSecret }}, items: [{ key: ca.crt, path: ca.crt }] }
        {{- end }}
        {{- with $roots.volume }}
        - {{ merge (dict "name" "mesh-roots") . | toJson }}
        {{- end }}
      {{- end }}
{{- if .Values.ha.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: drainkeeper
  namespace: {{ .Release.Namespace }}
  labels: {{- include "drainkeeper.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "drainkeeper.coordinator" . | nindent 6 }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: drainkeeper
  namespace: {{ .Release.Namespace }}
  labels: {{- include "drainkeeper.labels" . | nindent 4 }}
spec:
  selector: {{- include "drainkeeper.coordinator" . | nindent 4 }}
  ports:
    - { name: tls-webhook, port: 8443, targetPort: webhook }
    - { name: tls-mesh, port: 7443, targetPort: mesh }
    - { name: http-metrics, port: 9090, targetPort: metrics }
    {{- if .Values.plainEnvoy.enabled }}
    - { name: grpc-xds, port: 7071, targetPort: xds }
    {{- end }}
---
# Proxies check each replica's health by this name.
apiVersion: v1
kind: Service
metadata:
  name: drainkeeper-replicas
  namespace: {{ .Release.Namespace }}
  labels: {{- include "drainkeeper.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "drainkeeper.coordinator" . | nindent 4 }}
---
# The coordinator puts its certificate authority here, so it needs no right to create or list Secrets.
apiVersion: v1
kind: Secret
metadata:
  name: drainkeeper-authority
  namespace: {{ .Release.Namespace }}
  labels: {{- include "drainkeeper.labels" . | nindent 4 }}
{{- if and .Values.persistence.enabled (not (and .Values.ha.enabled .Values.valkey.url)) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: drainkeeper
  namespace: {{ .Release.Namespace }}
  labels: {{- include "drainkeeper.labels" . | nindent 4 }}
spec:
  accessModes: [ReadWriteOnce]
  resources: { requests: { storage: {{ quote .Values.persistence.size }} } }
  {{- with .Values.persistence.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- end }}
{{- /*
The user's resources, with a memory limit added if the user set none. The limit is 1 GiB for the watches and the
connections, plus 2 KiB for each of maxSessions. A namespace may hold four times maxSessions, and the tables count as
full at 85% of the limit, which leaves 435 bytes a session. The limit is also at least twice the memory request, in case
the user raised only the request.
*/}}
{{- define "drainkeeper.coordinator.resources" }}
{{- $resources := deepCopy (.Values.resources | default dict) }}
{{- $limits := $resources.limits | default dict }}
{{- if and $resources (not (hasKey $limits "memory")) }}
{{- $twiceRequested := divf (include "drainkeeper.bytes" ($resources.requests | default dict).memory) 524288 }}
{{- $forSessions := addf 1024 (divf .Values.maxSessions 512) }}
{{- $limit := maxf $twiceRequested $forSessions | ceil | int64 }}
{{- $_ := set $resources "limits" (set $limits "memory" (printf "%dMi" $limit)) }}
{{- end }}
{{- toJson $resources }}
{{- end }}
