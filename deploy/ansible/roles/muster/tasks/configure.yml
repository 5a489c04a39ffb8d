---
- name: Copy the configuration to the controllers
  ansible.builtin.copy:
    src: "{{ muster_config }}/"
    dest: /etc/muster/
    mode: preserve
    directory_mode: "0755"
  when: muster_is_controller

- name: Commit the configuration
  ansible.builtin.command: muster config apply /etc/muster/slurm.conf
  when: inventory_hostname == muster_console
  register: muster_applied
  changed_when: "'No change.' not in muster_applied.stdout"
