---
- name: Deploy a Muster cluster
  hosts: muster
  become: true
  gather_subset: [min]
  roles: [muster]
