---
- name: Start and enable the units
  ansible.builtin.systemd_service:
    name: "{{ item }}"
    enabled: true
    state: started
  loop: "{{ muster_units }}"
