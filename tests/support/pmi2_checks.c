/* What a PMI-2 server can get wrong, through Slurm's client: one check for each first argument. */
#include <slurm/pmi2.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAX PMI2_MAX_VALLEN
#define OK(call) require((call) == PMI2_SUCCESS, #call)

static int spawned, size, rank, app, found, length;
static char job[MAX], key[MAX], value[MAX], expected[MAX];

static void require(int holds, const char *what) {
    if (!holds) {
        fprintf(stderr, "rank %d: wrong %s\n", rank, what);
        exit(99);
    }
}

static void card(int of) {
    sprintf(key, "card-%d", of);
    sprintf(expected, ";a=b;;\n%0990d;", of);
}

static void exchange(void) {
    card(rank);
    OK(PMI2_KVS_Put(key, expected));
    OK(PMI2_KVS_Fence());
    for (int peer = 0; peer < size; peer++) {
        card(peer);
        OK(PMI2_KVS_Get(peer % 2 ? job : NULL, peer, key, value, MAX, &length));
        require(!strcmp(value, expected), "card");
    }
    require(PMI2_KVS_Get(job, 0, "nobody's", value, MAX, &length), "miss");
    require(PMI2_KVS_Get("another job", 0, key, value, MAX, &length), "job");

    char left[MAX], right[MAX], leader[MAX];
    int place, places;
    sprintf(value, "%d", rank);
    OK(PMIX_Ring(value, &place, &places, left, right, MAX));
    require(place == rank && places == size, "place in the ring");

    if (!strcmp(getenv("MPI_LOCALRANKID"), "0")) OK(PMI2_Info_PutNodeAttr("leader", value));
    OK(PMI2_Info_GetNodeAttr("leader", leader, MAX, &found, 1));
    require(found, "leader");
    OK(PMI2_Info_GetNodeAttr("nobody's", value, MAX, &found, 0));
    require(!found, "node attribute");
    OK(PMI2_Info_GetJobAttr("PMI_process_mapping", value, MAX, &found));
    require(found, "mapping");
    printf("%d of %d in app %d, between %s and %s, led by %s, in %s\n",
           rank, size, app, left, right, leader, value);
}

static void names(void) {
    if (rank == 0) OK(PMI2_Nameserv_publish("my ocean", NULL, "tag#0; port=1"));
    OK(PMI2_KVS_Fence());
    OK(PMI2_Nameserv_lookup("my ocean", NULL, value, MAX));
    OK(PMI2_KVS_Fence());
    if (rank == 0) OK(PMI2_Nameserv_unpublish("my ocean", NULL));
    OK(PMI2_KVS_Fence());
    require(PMI2_Nameserv_lookup("my ocean", NULL, expected, MAX), "lookup of what is gone");
    OK(PMI2_Info_GetJobAttr("universeSize", expected, MAX, &found));
    printf("%s among %s\n", value, expected);
}

static void spawn(const char *program) {
    const char *programs[] = {program, program};
    const char *first[] = {"child", "a;b"}, *second[] = {"child", "c d"};
    const char **arguments[] = {first, second};
    int counts[] = {2, 2}, ranks[] = {1, 2}, info_counts[] = {0, 1}, errors[3];
    MPID_Info port = {.key = "PARENT_ROOT_PORT_NAME", .value = "port"};
    MPID_Info directory = {.key = "wdir", .value = "/"};
    const MPID_Info *preput[] = {&port}, *infos[] = {NULL, &directory};
    OK(PMI2_Job_Spawn(2, programs, counts, arguments, ranks, info_counts, infos, 1, preput,
                      value, MAX, errors));
    require(*value && strcmp(value, job), "id of the new job");
}

int main(int argc, char **argv) {
    const char *check = argv[1];
    OK(PMI2_Init(&spawned, &size, &rank, &app));
    OK(PMI2_Job_GetId(job, MAX));
    require(spawned == !strcmp(check, "child"), "parent");
    if (!strcmp(check, "exchange")) exchange();
    else if (!strcmp(check, "names")) names();
    else if (!strcmp(check, "spawn")) spawn(argv[0]);
    else if (!strcmp(check, "child")) {
        OK(PMI2_KVS_Get(job, PMI2_ID_NULL, "PARENT_ROOT_PORT_NAME", value, MAX, &length));
        printf("%d of %d has %s and %s in %s\n", rank, size, value, argv[2], getcwd(key, MAX));
    } else {
        OK(PMI2_KVS_Fence());
        if (rank != size - 1) pause();
        if (!strcmp(check, "abort")) PMI2_Abort(1, argv[2]);
        return 0;
    }
    return PMI2_Finalize();
}
