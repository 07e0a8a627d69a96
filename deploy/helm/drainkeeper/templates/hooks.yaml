{{- /* A Job that Helm runs as a hook, with rights that last as long as it does.
Arguments: root, name, hook, weight, retries, args, rules, and namespaceRules if it needs any. */}}
{{- define "drainkeeper.hookJob" }}
{{- $root := .root }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  namespace: {{ $root.Release.Namespace }}
  {{- include "drainkeeper.hookMetadata" . | nindent 2 }}
{{- range $kind, $rules := dict "ClusterRole" .rules "Role" .namespaceRules }}
{{- if $rules }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  {{- if eq $kind "Role" }}
  namespace: {{ $root.Release.Namespace }}
  {{- end }}
  {{- include "drainkeeper.hookMetadata" $ | nindent 2 }}
rules: {{- $rules | trim | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- if eq $kind "Role" }}
  namespace: {{ $root.Release.Namespace }}
  {{- end }}
  {{- include "drainkeeper.hookMetadata" $ | nindent 2 }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $.name }} }
subjects: [{ kind: ServiceAccount, name: {{ $.name }}, namespace: {{ $root.Release.Namespace }} }]
{{- end }}
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  namespace: {{ $root.Release.Namespace }}
  {{- include "drainkeeper.hookMetadata" . | nindent 2 }}
    helm.sh/hook-weight: {{ quote .weight }}
    # Helm 3.18 and later show the Job's output, such as the drains that an uninstall cuts.
    helm.sh/hook-output-log-policy: hook-succeeded,hook-failed
spec:
  backoffLimit: {{ .retries }}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: drainkeeper
        app.kubernetes.io/component: {{ first .args }}
        {{- include "drainkeeper.outsideMesh" $root | nindent 8 }}
    spec:
      restartPolicy: Never
      serviceAccountName: {{ .name }}
      {{- include "drainkeeper.placement" $root | nindent 6 }}
      containers:
        - name: {{ first .args }}
          image: {{ include "drainkeeper.image" $root | quote }}
          imagePullPolicy: {{ $root.Values.image.pullPolicy }}
          args: {{ toJson .args }}
          resources: {{ include "drainkeeper.lifecycle.resources" $root }}
          {{- include "drainkeeper.restricted" $root | nindent 10 }}
{{- end }}

{{- define "drainkeeper.hookMetadata" -}}
name: {{ .name }}
labels: {{- include "drainkeeper.labels" .root | nindent 2 }}
annotations:
  helm.sh/hook: {{ .hook }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}

{{- /* A Job that removes what the given parts of drainkeeper added to the cluster. It runs after they have lost their
rights, so they cannot put anything back. Arguments: root, name, hook and parts. */}}
{{- define "drainkeeper.cleanUp" }}
{{- $args := list "uninstall" (print "--only=" (join "," .parts)) }}
{{- $rules := include "drainkeeper.cleanUpRules" . }}
{{- include "drainkeeper.hookJob" (dict "root" .root "name" .name "hook" .hook "weight" 1 "retries" 3 "args" $args "rules" $rules) }}
{{- end }}

{{- define "drainkeeper.cleanUpRules" }}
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
{{- end }}

{{- $enabled := list }}
{{- $disabled := list }}
{{- range $part, $module := dict "node-gate" .Values.nodeGate "restart-guard" .Values.restartGuard }}
{{- if $module.enabled }}
{{- $enabled = append $enabled $part }}
{{- else }}
{{- $disabled = append $disabled $part }}
{{- end }}
{{- end }}
{{- include "drainkeeper.cleanUp" (dict "root" . "name" "drainkeeper-uninstall" "hook" "post-delete" "parts" (append $enabled "drains")) }}

{{- /* Neither a rollback nor Argo CD can tell the chart that a module was on before, so this runs whenever one is off. */}}
{{- with $disabled }}
{{- include "drainkeeper.cleanUp" (dict "root" $ "name" "drainkeeper-switch-off" "hook" "post-upgrade,post-rollback" "parts" .) }}
{{- end }}

{{- if ne (toString .Values.webhook.wait) "false" }}
{{- $args := list "wait-for-webhooks" }}
{{- with include "drainkeeper.modules" . }}
{{- $args = append $args (print "--modules=" .) }}
{{- end }}
{{- $job := dict "root" . "name" "drainkeeper-wait" "hook" "post-install,post-upgrade,post-rollback" "weight" 2 "retries" 1 "args" $args }}
{{- $_ := set $job "rules" "- { apiGroups: [admissionregistration.k8s.io], resources: [mutatingwebhookconfigurations], resourceNames: [drainkeeper, drainkeeper-lifecycle], verbs: [get] }" }}
{{- $_ := set $job "namespaceRules" "- { apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create] }" }}
{{- include "drainkeeper.hookJob" $job }}
{{- end }}
