---
galaxy_info:
  author: The Muster project
  description: Installs Muster, founds a cluster or joins hosts to it, and applies its configuration
  license: Apache-2.0
  min_ansible_version: "2.16"
  standalone: false
