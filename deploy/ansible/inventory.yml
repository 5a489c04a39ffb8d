---
# An example. The group `muster` has every host of the cluster.
muster:
  vars:
    muster_package: /srv/muster/muster.rpm
    muster_config: /srv/muster/etc
  hosts:
    login:
      muster_environment: {MUSTER_NO_JOBS: "true"}
    n[1:4]:
  children:
    muster_controllers:
      hosts:
        ctl[1:3]:
