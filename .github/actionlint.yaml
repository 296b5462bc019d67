self-hosted-runner:
  labels: [h100]
