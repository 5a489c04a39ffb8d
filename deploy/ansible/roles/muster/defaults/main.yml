---
# The .rpm or .deb, on the machine that runs Ansible. Empty if the hosts have Muster already.
muster_package: ""
# The folder with slurm.conf and the files beside it, on that machine. Empty leaves the configuration alone.
muster_config: ""
# The hosts that run a controller.
muster_controller_hosts: "{{ groups['muster_controllers'] }}"
# What the cluster calls the host. For a node, this is its NodeName.
muster_name: "{{ inventory_hostname_short }}"
# A token to join with, such as a reusable one. If it is empty, a controller makes one for each new host.
muster_token: ""
# The variables for /etc/default/muster.
muster_environment: {}
# The zone in which to open Muster's ports. Empty leaves firewalld alone.
muster_firewalld_zone: ""
