{{- if and .Values.ha.enabled (not .Values.valkey.url) }}
{{- /* It is safe for this Valkey to lose its data at any time, since the replicas refill it. */}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: drainkeeper-valkey
  namespace: {{ .Release.Namespace }}
  labels: {{- include "drainkeeper.labels" . | nindent 4 }}
spec:
  replicas: 1
  # If two Valkey pods ran at once, the coordinator's replicas could be split between them.
  strategy: { type: Recreate }
  selector:
    matchLabels: {{- include "drainkeeper.valkey" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "drainkeeper.valkey" . | nindent 8 }}
        {{- include "drainkeeper.outsideMesh" . | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 10
      {{- $security := deepCopy (.Values.valkey.podSecurityContext | default dict) }}
      {{- range $key, $value := $security }}
      {{- if and (include "drainkeeper.isOpenShift" $) (eq (toString $value) "999") }}
      {{- $_ := unset $security $key }}
      {{- end }}
      {{- end }}
      securityContext: {{ toJson $security }}
      {{- include "drainkeeper.placement" . | nindent 6 }}
      containers:
        - name: valkey
          image: {{ printf "%s:%v" .Values.valkey.image.repository .Values.valkey.image.tag | quote }}
          imagePullPolicy: {{ .Values.valkey.image.pullPolicy }}
          command: [valkey-server]
          args:
            - --requirepass
            - $(PASSWORD)
            - --save
            - ""
            {{- with ((.Values.valkey.resources).limits).memory }}
            {{- /* The rest of the limit is for fragmentation, buffers, and the fork that rewrites the file. */}}
            - --maxmemory
            - {{ div (include "drainkeeper.bytes" .) 2 | quote }}
            {{- end }}
            {{- if .Values.persistence.enabled }}
            - --appendonly
            - "yes"
            - --dir
            - /data
            {{- end }}
          env:
            # The coordinator writes the password, so on a first install this pod waits a few seconds.
            - name: PASSWORD
              valueFrom: { secretKeyRef: { name: drainkeeper-authority, key: store-password } }
          ports:
            - { name: valkey, containerPort: 6379 }
          readinessProbe:
            tcpSocket: { port: valkey }
            periodSeconds: 1
            failureThreshold: 10
          livenessProbe:
            tcpSocket: { port: valkey }
            initialDelaySeconds: 10
          resources: {{ toJson .Values.valkey.resources }}
          {{- include "drainkeeper.restricted" . | nindent 10 }}
      {{- if .Values.persistence.enabled }}
          volumeMounts:
            - { name: state, mountPath: /data }
      volumes:
        - name: state
          persistentVolumeClaim: { claimName: drainkeeper }
      {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: drainkeeper-valkey
  namespace: {{ .Release.Namespace }}
  labels: {{- include "drainkeeper.labels" . | nindent 4 }}
spec:
  selector: {{- include "drainkeeper.valkey" . | nindent 4 }}
  ports:
    - { name: tcp-valkey, port: 6379, targetPort: valkey }
{{- end }}
