"""A group's members read each other's information, as Open MPI's UCX module does.

With PMIx 5.0 they cannot, under Open MPI's own launcher either.
"""

import subprocess

import pytest

from support.needs import need, need_program

# It calls only functions that are the same from PMIx 4.2 on, so Debian's headers serve them all.
MEMBER = r"""
#include <pmix.h>
#include <stdio.h>
#define OK(call) if ((call) != PMIX_SUCCESS) return printf("failed: %s\n", #call), 1

int main(void) {
    pmix_proc_t me, members[3];
    pmix_info_t mine[2] = {0}, endpoint[3] = {0}, infos[3] = {0}, asked[2] = {0}, *results;
    pmix_value_t *number, *text, *address;
    size_t count, context = 0;
    char name[32];
    OK(PMIx_Init(&me, NULL, 0));
    for (int rank = 0; rank < 3; rank++) members[rank] = me, members[rank].rank = rank;
    for (size_t round = 1; round <= 2; round++) {
        size_t own = 100 * round + me.rank;
        sprintf(name, "rank-%u", me.rank);
        PMIx_Info_load(&mine[0], PMIX_GROUP_LOCAL_CID, &own, PMIX_SIZE);
        PMIx_Info_load(&mine[1], "name", name, PMIX_STRING);
        pmix_data_array_t shared = {PMIX_INFO, 2, mine};
        PMIx_Info_load(&infos[0], PMIX_GROUP_ASSIGN_CONTEXT_ID, NULL, PMIX_BOOL);
        PMIx_Info_load(&infos[1], PMIX_GROUP_INFO, &shared, PMIX_DATA_ARRAY);
        /* libpmix is meant to add this itself, from what was put, but 6.1.0 leaves it out. */
        pmix_scope_t scope = PMIX_GLOBAL;
        PMIx_Info_load(&endpoint[0], PMIX_PROCID, &me, PMIX_PROC);
        PMIx_Info_load(&endpoint[1], PMIX_DATA_SCOPE, &scope, PMIX_SCOPE);
        PMIx_Info_load(&endpoint[2], "address", name, PMIX_STRING);
        pmix_data_array_t endpoints = {PMIX_INFO, 3, endpoint};
        PMIx_Info_load(&infos[2], PMIX_PROC_DATA, &endpoints, PMIX_DATA_ARRAY);
        sprintf(name, "group-%zu", round);
        OK(PMIx_Group_construct(name, members, 3, infos, 3, &results, &count));
        for (size_t i = 0; i < count; i++)
            if (!strcmp(results[i].key, PMIX_GROUP_CONTEXT_ID))
                context = results[i].value.data.size;
        int seconds = 5;
        PMIx_Info_load(&asked[0], PMIX_GROUP_CONTEXT_ID, &context, PMIX_SIZE);
        PMIX_INFO_SET_QUALIFIER(&asked[0]);
        PMIx_Info_load(&asked[1], PMIX_TIMEOUT, &seconds, PMIX_INT);
        pmix_proc_t *next = &members[(me.rank + 1) % 3];
        OK(PMIx_Get(next, PMIX_GROUP_LOCAL_CID, asked, 2, &number));
        OK(PMIx_Get(next, "name", asked, 2, &text));
        OK(PMIx_Get(next, "address", &asked[1], 1, &address));
        printf("%zu of %s at %s\n", number->data.size, text->data.string, address->data.string);
        OK(PMIx_Fence(NULL, 0, NULL, 0));
    }
    return PMIx_Finalize(NULL, 0);
}
"""


@pytest.mark.parametrize("hosts", ["a:3", "a:2,b:1"])
def test_members_read_each_others_information(pyrun, pmix_6, tmp_path, hosts):
    flags = subprocess.run([need_program("pkg-config"), "--cflags", "pmix"], capture_output=True)
    need(flags.returncode == 0, "libpmix-dev is not installed")
    gcc = [need_program("gcc"), *flags.stdout.split(), "-o", tmp_path / "member", "-x", "c", "-"]
    gcc += ["-x", "none", pmix_6 / "libpmix.so.2", f"-Wl,-rpath,{pmix_6}"]
    subprocess.run(gcc, input=MEMBER.encode(), check=True)
    assert pyrun.ok("--launcher", "local", "-H", hosts, "./member").lines == [
        f"{100 * turn + rank} of rank-{rank} at rank-{rank}" for turn in (1, 2) for rank in range(3)
    ]
