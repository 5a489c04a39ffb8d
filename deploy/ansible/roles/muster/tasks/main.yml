---
- name: Install the package
  ansible.builtin.import_tasks: install.yml
  when: muster_package != ""

- name: Write the daemons' variables
  ansible.builtin.copy:
    dest: /etc/default/muster
    content: |
      # Written by Ansible.
      {% for name, value in muster_environment | dictsort %}
      {{ name }}={{ value | string | quote }}
      {% endfor %}
    mode: "0644"
  register: muster_variables

- name: Open the ports
  ansible.builtin.import_tasks: firewalld.yml
  when: muster_firewalld_zone != ""

- name: Make the hosts a cluster
  ansible.builtin.import_tasks: enrol.yml

- name: Restart the daemons that have changed
  when:
    - muster_enrolled.stat.exists
    - muster_variables is changed or muster_dnf is changed or muster_apt is changed
  block:
    - name: Restart the controllers, one at a time
      ansible.builtin.include_tasks: restart.yml
      loop: "{{ muster_controller_hosts }}"
      loop_control:
        loop_var: muster_restarted

    - name: Restart the agent, which leaves jobs running
      ansible.builtin.systemd_service:
        name: muster-agent
        state: restarted

- name: Apply the configuration
  ansible.builtin.import_tasks: configure.yml
  when: muster_config != ""
