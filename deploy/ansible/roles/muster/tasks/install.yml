---
- name: Copy the package
  ansible.builtin.copy:
    src: "{{ muster_package }}"
    dest: /var/cache/muster/
    mode: "0644"
    directory_mode: "0755"

- name: Install the RPM, which is not signed
  ansible.builtin.dnf:
    name: /var/cache/muster/{{ muster_package | basename }}
    disable_gpg_check: true
  when: muster_package.endswith(".rpm")
  register: muster_dnf

- name: Install the Debian package
  ansible.builtin.apt:
    deb: /var/cache/muster/{{ muster_package | basename }}
  when: not muster_package.endswith(".rpm")
  register: muster_apt
