---
# The ports are named, and not the package's services, since firewalld reads those only at a reload,
# which would drop the site's other runtime rules.
- name: Open each port, now and for good
  ansible.builtin.command:
    argv: "{{ ['firewall-cmd', '--zone', muster_firewalld_zone, '--add-port', item.0 ~ '/tcp'] + item.1 }}"
  loop: "{{ (([6827, 6828] if muster_is_controller else []) + [6830]) | product([[], ['--permanent']]) }}"
  register: muster_opened
  changed_when: "'ALREADY_ENABLED' not in muster_opened.stderr"
