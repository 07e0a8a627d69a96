# For Google Kubernetes Engine. It follows the provider's documentation, and has not been run there: see docs/platforms.md.
webhook:
  # A private cluster's firewall lets the API server reach only 443 and 10250.
  port: 10250
