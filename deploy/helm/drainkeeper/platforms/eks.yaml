# For Amazon EKS. It follows the provider's documentation, and has not been run there: see docs/platforms.md.
webhook:
  # The control plane's security group may always reach the kubelet's port, and often no other on the nodes.
  port: 10250
