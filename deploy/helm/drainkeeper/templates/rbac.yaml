apiVersion: v1
kind: ServiceAccount
metadata:
  name: drainkeeper
  namespace: {{ .Release.Namespace }}
  labels: {{- include "drainkeeper.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: drainkeeper
  labels: {{- include "drainkeeper.labels" . | nindent 4 }}
rules:
  # The coordinator patches a pod's draining label, its deletion cost, and its annotation for cluster-autoscaler.
  - { apiGroups: [""], resources: [pods], verbs: [get, list, watch, patch] }
  # The coordinator adds the label that makes istiod keep terminating pods, and creates and deletes Services of its own.
  - { apiGroups: [""], resources: [services], verbs: [get, list, watch, patch, create, delete] }
  - { apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, patch, create, delete] }
  - { apiGroups: [events.k8s.io], resources: [events], verbs: [create] }
  # A token review tells the coordinator which pod a hook runs in.
  - { apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create] }
  # These tell the coordinator who calls the API, and what they may do.
  - { apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests], verbs: [get, delete] }
  - { apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create] }
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [drainkeeper]
    verbs: [get, update]
  {{- if .Values.istio.enabled }}
  - { apiGroups: [""], resources: [configmaps], resourceNames: [{{ (.Values.istio.roots).configMap | default "istio-ca-root-cert" | quote }}], verbs: [get] }
  - { apiGroups: [networking.istio.io], resources: [destinationrules, virtualservices], verbs: [list, watch] }
  - { apiGroups: [gateway.networking.k8s.io], resources: [httproutes, grpcroutes], verbs: [list, watch] }
  - { apiGroups: [networking.k8s.io], resources: [ingresses], verbs: [list, watch] }
  {{- end }}
  # With istio.enabled false, these only let the coordinator remove what it made before.
  - { apiGroups: [networking.istio.io], resources: [envoyfilters], verbs: [list] }
  - apiGroups: [networking.istio.io]
    resources: [envoyfilters]
    resourceNames: [drainkeeper-stub, drainkeeper-filters, drainkeeper-services, drainkeeper-ambient-stub, drainkeeper-ambient-filters]
    verbs: [delete{{ if .Values.istio.enabled }}, patch, create{{ end }}]
  - apiGroups: [networking.istio.io]
    resources: [workloadentries]
    verbs: [list, delete{{ if .Values.istio.enabled }}, patch, create{{ end }}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: drainkeeper
  labels: {{- include "drainkeeper.labels" . | nindent 4 }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: drainkeeper }
subjects: [{ kind: ServiceAccount, name: drainkeeper, namespace: {{ .Release.Namespace }} }]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: drainkeeper
  namespace: {{ .Release.Namespace }}
  labels: {{- include "drainkeeper.labels" . | nindent 4 }}
rules:
  - { apiGroups: [""], resources: [secrets], resourceNames: [drainkeeper-authority], verbs: [get, update] }
  - { apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [drainkeeper], verbs: [get, update] }
  - { apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: drainkeeper
  namespace: {{ .Release.Namespace }}
  labels: {{- include "drainkeeper.labels" . | nindent 4 }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: drainkeeper }
subjects: [{ kind: ServiceAccount, name: drainkeeper, namespace: {{ .Release.Namespace }} }]
