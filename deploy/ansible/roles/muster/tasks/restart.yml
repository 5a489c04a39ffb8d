---
- name: Restart one controller, and stop the play unless it returns
  when: inventory_hostname == muster_restarted
  any_errors_fatal: true
  block:
    - name: Restart the controller
      ansible.builtin.systemd_service:
        name: muster-controller
        state: restarted

    - name: Wait until it follows or leads
      ansible.builtin.command: muster status
      register: muster_status
      until: muster_status.stdout is search('^' ~ muster_name | regex_escape ~ ' +(follower|leader)', multiline=true)
      retries: 300
      delay: 1
      changed_when: false
