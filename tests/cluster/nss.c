/* An NSS module called `directory`. Uids 62000 to 62099 are `memberUID`, with the group `members`.
 * They and `nobody` are also in `project`, whose entry takes 2 MiB.
 *
 * The file that DIRECTORY_STATE names may hold three numbers: the status to answer with, in place of the
 * truth, for users, for groups and for memberships. 1 is the truth. A fourth is a uid that was removed.
 */
#include <errno.h>
#include <grp.h>
#include <nss.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { FIRST = 62000, LAST = 62099, MEMBERS = 62000, PROJECT = 62500, PROJECT_BYTES = 2 << 20 };
enum { USERS, GROUPS, MEMBERSHIPS, REMOVED };

static int state(int which) {
    int values[] = {1, 1, 1, 0};
    FILE *file = fopen(getenv("DIRECTORY_STATE"), "r");
    for (int at = 0; file && at <= REMOVED && fscanf(file, "%d", values + at) == 1; at++) {}
    if (file) fclose(file);
    return values[which];
}

static enum nss_status fail(enum nss_status status, int *error) {
    *error = status == NSS_STATUS_TRYAGAIN ? EAGAIN : ENOENT;
    return status;
}

enum nss_status _nss_directory_getpwuid_r(uid_t uid, struct passwd *out, char *buffer, size_t size, int *error) {
    int status = state(USERS);
    if (status != 1) return fail(status, error);
    if (uid < FIRST || uid > LAST || uid == state(REMOVED)) return fail(NSS_STATUS_NOTFOUND, error);
    snprintf(buffer, size, "member%u", uid);
    *out = (struct passwd){buffer, "x", uid, MEMBERS, "", "/", "/bin/sh"};
    return NSS_STATUS_SUCCESS;
}

enum nss_status _nss_directory_getgrgid_r(gid_t gid, struct group *out, char *buffer, size_t size, int *error) {
    static char *nobody[] = {NULL};
    int status = state(GROUPS);
    if (status != 1) return fail(status, error);
    if (gid != MEMBERS && gid != PROJECT) return fail(NSS_STATUS_NOTFOUND, error);
    if (gid == PROJECT && size < PROJECT_BYTES) {
        *error = ERANGE;
        return NSS_STATUS_TRYAGAIN;
    }
    *out = (struct group){gid == PROJECT ? "project" : "members", "x", gid, nobody};
    return NSS_STATUS_SUCCESS;
}

enum nss_status _nss_directory_getgrnam_r(const char *name, struct group *out, char *buffer, size_t size, int *error) {
    return _nss_directory_getgrgid_r(strcmp(name, "project") ? 0 : PROJECT, out, buffer, size, error);
}

enum nss_status _nss_directory_initgroups_dyn(const char *user, gid_t own, long *length, long *room, gid_t **list,
                                              long limit, int *error) {
    int status = state(MEMBERSHIPS);
    if (status != 1) return fail(status, error);
    if (strncmp(user, "member", 6) && strcmp(user, "nobody")) return fail(NSS_STATUS_NOTFOUND, error);
    if (*length == *room) *list = realloc(*list, ++*room * sizeof **list);
    (*list)[(*length)++] = PROJECT;
    return NSS_STATUS_SUCCESS;
}
