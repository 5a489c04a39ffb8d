---
- name: See whether the host is in a cluster
  ansible.builtin.stat:
    path: "{{ muster_certificate }}"
    get_checksum: false
  register: muster_enrolled

# All are asked, even under --limit. Else a controller that has lost its disk could found a second cluster.
- name: See which controllers are in a cluster # noqa: run-once[task]
  ansible.builtin.stat:
    path: "{{ muster_certificate }}"
    get_checksum: false
  loop: "{{ muster_controller_hosts }}"
  delegate_to: "{{ item }}"
  run_once: true
  register: muster_members

- name: Choose the controller that makes tokens and applies the configuration
  ansible.builtin.set_fact:
    muster_console: "{{ (muster_found + muster_controller_hosts) | first }}"
    muster_is_founder: "{{ muster_found == [] and inventory_hostname == muster_controller_hosts | first }}"
  vars:
    muster_found: "{{ muster_members.results | selectattr('stat.exists') | map(attribute='item') | list }}"

- name: Found the cluster
  ansible.builtin.command:
    argv: [muster, init, --name, "{{ muster_name }}", --state, "{{ muster_state }}"]
    creates: "{{ muster_certificate }}"
  when: muster_is_founder

- name: Start the daemons of the hosts that are in it
  ansible.builtin.import_tasks: start.yml
  when: muster_is_founder or muster_enrolled.stat.exists

- name: Add the other hosts
  when: not (muster_is_founder or muster_enrolled.stat.exists)
  block:
    - name: Make a token
      ansible.builtin.command:
        argv: [muster, token, --role, "{{ 'controller' if muster_is_controller else 'node' }}", "{{ muster_name }}"]
      delegate_to: "{{ muster_console }}"
      when: muster_is_controller or muster_token == ""
      changed_when: true
      no_log: true
      register: muster_made

    # Its result holds the token, so only its complaint is shown.
    - name: Join with the token
      ansible.builtin.command:
        argv: [muster, join, --name, "{{ muster_name }}", --state, "{{ muster_state }}", "-"]
        stdin: "{{ muster_made.stdout | default(muster_token) }}"
        creates: "{{ muster_certificate }}"
      no_log: true
      failed_when: false
      register: muster_joined

    - name: Say why the host has not joined
      ansible.builtin.fail:
        msg: "{{ muster_joined.stderr | default(muster_joined.msg) }}"
      when: muster_joined.rc != 0

    - name: Start the daemons of the new hosts
      ansible.builtin.import_tasks: start.yml
