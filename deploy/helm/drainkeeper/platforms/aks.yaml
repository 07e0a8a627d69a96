# For Azure Kubernetes Service with its Istio add-on. It follows the provider's documentation, and has not been run there: see docs/platforms.md.
istio:
  rootNamespace: aks-istio-system
