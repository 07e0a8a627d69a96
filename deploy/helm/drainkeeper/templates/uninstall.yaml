{{- /* A Job that removes what the given parts of drainkeeper added to the cluster. It runs after the coordinator has
lost its rights for those parts, so the coordinator cannot put anything back.
Arguments: root, name, hook and parts. */}}
{{- define "drainkeeper.cleanUp" }}
{{- $root := .root }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  namespace: {{ $root.Release.Namespace }}
  {{- include "drainkeeper.cleanUpMetadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "drainkeeper.cleanUpMetadata" . | nindent 2 }}
rules:
  {{- if has "drains" .parts }}
  - { apiGroups: [""], resources: [pods], verbs: [list, patch] }
  - { apiGroups: [""], resources: [services], verbs: [list, patch, delete] }
  - { apiGroups: [events.k8s.io], resources: [events], verbs: [create] }
  - { apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, delete] }
  - { apiGroups: [networking.istio.io], resources: [envoyfilters, workloadentries], verbs: [list, delete] }
  {{- end }}
  {{- if has "node-gate" .parts }}
  - { apiGroups: [""], resources: [nodes], verbs: [get, list, patch] }
  {{- end }}
  {{- if has "restart-guard" .parts }}
  - { apiGroups: [""], resources: [pods, replicationcontrollers], verbs: [list, patch] }
  - { apiGroups: [apps], resources: [replicasets, statefulsets, daemonsets], verbs: [list, patch] }
  - { apiGroups: [batch], resources: [jobs], verbs: [list, patch] }
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {{- include "drainkeeper.cleanUpMetadata" . | nindent 2 }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ .name }} }
subjects: [{ kind: ServiceAccount, name: {{ .name }}, namespace: {{ $root.Release.Namespace }} }]
---
apiVersion: batch/v1
kind: Job
metadata:
  namespace: {{ $root.Release.Namespace }}
  {{- include "drainkeeper.cleanUpMetadata" . | nindent 2 }}
    helm.sh/hook-weight: "1"
    # Helm 3.18 and later show the Job's output, such as the drains that it cuts.
    helm.sh/hook-output-log-policy: hook-succeeded,hook-failed
spec:
  backoffLimit: 3
  template:
    metadata:
      labels:
        app.kubernetes.io/name: drainkeeper
        app.kubernetes.io/component: uninstall
        {{- include "drainkeeper.outsideMesh" $root | nindent 8 }}
    spec:
      restartPolicy: Never
      serviceAccountName: {{ .name }}
      {{- include "drainkeeper.placement" $root | nindent 6 }}
      containers:
        - name: uninstall
          image: {{ include "drainkeeper.image" $root | quote }}
          imagePullPolicy: {{ $root.Values.image.pullPolicy }}
          args: [uninstall, "--only={{ join "," .parts }}"]
          resources: {{ toJson $root.Values.resources }}
          {{- include "drainkeeper.restricted" $root | nindent 10 }}
{{- end }}

{{- define "drainkeeper.cleanUpMetadata" -}}
name: {{ .name }}
labels: {{- include "drainkeeper.labels" .root | nindent 2 }}
annotations:
  helm.sh/hook: {{ .hook }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}

{{- $enabled := list }}
{{- $switchedOff := list }}
{{- range $part, $module := dict "node-gate" .Values.nodeGate "restart-guard" .Values.restartGuard }}
{{- if $module.enabled }}
{{- $enabled = append $enabled $part }}
{{- else if $.Release.IsUpgrade }}
{{- /* If a disabled module's ClusterRole still exists, this is the upgrade that disables the module. */}}
{{- if lookup "rbac.authorization.k8s.io/v1" "ClusterRole" "" (print "drainkeeper-" $part) }}
{{- $switchedOff = append $switchedOff $part }}
{{- end }}
{{- end }}
{{- end }}
{{- include "drainkeeper.cleanUp" (dict "root" . "name" "drainkeeper-uninstall" "hook" "post-delete" "parts" (append $enabled "drains")) }}
{{- with $switchedOff }}
{{- include "drainkeeper.cleanUp" (dict "root" $ "name" "drainkeeper-switch-off" "hook" "post-upgrade" "parts" .) }}
{{- end }}
