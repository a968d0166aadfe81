/* What a launcher can get wrong, one check for each first argument. Rank 0 prints the outcome. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD

static int rank, size;

static void require(int holds, const char *what) {
    if (!holds) {
        fprintf(stderr, "rank %d: wrong %s\n", rank, what);
        MPI_Abort(WORLD, 99);
    }
}

static int sum(int value, MPI_Comm comm) {
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_SUM, comm);
    return value;
}

static int size_of(MPI_Comm comm) {
    int count;
    MPI_Comm_size(comm, &count);
    return count;
}

static int attribute(int key) {
    int *value, found;
    MPI_Comm_get_attr(WORLD, key, &value, &found);
    return found ? *value : -1;
}

static int neighbours(MPI_Comm comm) {
    MPI_Comm node;
    MPI_Comm_split_type(comm, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    int count = size_of(node);
    MPI_Comm_free(&node);
    return count;
}

/* The library's idea of who shares a node must be the launcher's. */
static void allreduce(void) {
    const char *local_size = getenv("PYRUN_LOCAL_SIZE");
    require(!local_size || neighbours(WORLD) == atoi(local_size), "neighbours");
    int total = sum(rank + 1, WORLD);
    if (rank == 0) printf("%d ranks add up to %d\n", size, total);
}

/* Every eager limit is a power of two, less a header: send each size from 128 below to 1 above. */
static void eager_limits(void) {
    enum { BELOW = 128, COUNT = BELOW + 2 };
    int sent = 0;
    for (int limit = 1 << 10; limit <= 1 << 17; limit *= 2, sent += COUNT) {
        MPI_Request requests[2 * COUNT];
        MPI_Status statuses[2 * COUNT];
        size_t room = limit + 1;
        unsigned char *out = malloc(room + size), *in = calloc(COUNT, room);
        int next = (rank + 1) % size, previous = (rank + size - 1) % size;
        for (size_t i = 0; i < room + size; i++) out[i] = i % 251;
        for (int i = 0; i < COUNT; i++) {
            MPI_Irecv(in + i * room, room, MPI_BYTE, previous, i, WORLD, &requests[i]);
            MPI_Isend(out + rank, limit - BELOW + i, MPI_BYTE, next, i, WORLD, &requests[COUNT + i]);
        }
        MPI_Waitall(2 * COUNT, requests, statuses);
        for (int i = 0, length; i < COUNT; i++) {
            MPI_Get_count(&statuses[i], MPI_BYTE, &length);
            require(length == limit - BELOW + i, "length");
            require(!memcmp(in + i * room, out + previous, length), "data");
        }
        free(out);
        free(in);
    }
    sent = sum(sent, WORLD);
    if (rank == 0) printf("%d messages arrived intact\n", sent);
}

/* The last rank leaves as told, while the others wait. */
static void leave(const char *how) {
    MPI_Barrier(WORLD);
    if (rank != size - 1) pause();
    if (!strcmp(how, "abort")) MPI_Abort(WORLD, 42);
    _exit(0);
}

/* Both sides count their ranks, and add up the children's app numbers and arguments. */
static void meet(MPI_Comm other, int second, int value) {
    MPI_Comm all;
    MPI_Intercomm_merge(other, second, &all);
    int total = sum(value, all), near = neighbours(all);
    if (!second && rank == 0) printf("%d together, total %d\nnear %d\n", size_of(all), total, near);
    MPI_Comm_free(&all);
    MPI_Comm_disconnect(&other);
}

static void spawn(char *program, int times, int count) {
    for (int i = 0; i < times; i++) {
        MPI_Comm children;
        char *arguments[] = {"child", "10", NULL};
        MPI_Comm_spawn(program, arguments, count, MPI_INFO_NULL, 0, WORLD, &children,
                       MPI_ERRCODES_IGNORE);
        meet(children, 0, 0);
    }
}

static void spawn_multiple(char *program) {
    MPI_Comm children;
    char *first[] = {"child", "10", NULL}, *second[] = {"child", "100", NULL};
    char *programs[] = {program, program}, **arguments[] = {first, second};
    int counts[] = {1, 2};
    MPI_Info infos[] = {MPI_INFO_NULL, MPI_INFO_NULL};
    MPI_Comm_spawn_multiple(2, programs, arguments, counts, infos, 0, WORLD, &children,
                            MPI_ERRCODES_IGNORE);
    meet(children, 0, 0);
}

static void child(int value) {
    MPI_Comm parent;
    MPI_Comm_get_parent(&parent);
    meet(parent, 1, value + attribute(MPI_APPNUM));
}

static void serve(const char *name) {
    char port[MPI_MAX_PORT_NAME];
    MPI_Comm client;
    if (rank == 0) {
        MPI_Open_port(MPI_INFO_NULL, port);
        MPI_Publish_name(name, MPI_INFO_NULL, port);
        puts("published");
        fflush(stdout);
    }
    MPI_Comm_accept(port, MPI_INFO_NULL, 0, WORLD, &client);
    meet(client, 0, 1);
    if (rank == 0) MPI_Unpublish_name(name, MPI_INFO_NULL, port);
}

static void visit(const char *name) {
    char port[MPI_MAX_PORT_NAME];
    MPI_Comm server;
    if (rank == 0) MPI_Lookup_name(name, MPI_INFO_NULL, port);
    MPI_Comm_connect(port, MPI_INFO_NULL, 0, WORLD, &server);
    meet(server, 1, 100);
}

#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
static int session(void) {
    MPI_Session session;
    MPI_Group group;
    MPI_Comm comm;
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
    MPI_Group_from_session_pset(session, "mpi://WORLD", &group);
    MPI_Comm_create_from_group(group, "checks", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
    MPI_Comm_rank(comm, &rank);
    int total = sum(rank + 1, comm);
    if (rank == 0) printf("%d ranks add up to %d\n", size_of(comm), total);
    MPI_Comm_free(&comm);
    MPI_Group_free(&group);
    return MPI_Session_finalize(&session);
}
#else
static int session(void) { return 2; }
#endif

int main(int argc, char **argv) {
    const char *check = argv[1];
    if (!strcmp(check, "session")) return session();
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    size = size_of(WORLD);
    if (!strcmp(check, "allreduce")) allreduce();
    else if (!strcmp(check, "eager")) eager_limits();
    else if (!strcmp(check, "abort") || !strcmp(check, "exit")) leave(check);
    else if (!strcmp(check, "spawn")) spawn(argv[0], atoi(argv[2]), atoi(argv[3]));
    else if (!strcmp(check, "spawn-multiple")) spawn_multiple(argv[0]);
    else if (!strcmp(check, "child")) child(atoi(argv[2]));
    else if (!strcmp(check, "serve")) serve(argv[2]);
    else if (!strcmp(check, "visit")) visit(argv[2]);
    else if (!strcmp(check, "universe")) printf("%d\n", attribute(MPI_UNIVERSE_SIZE));
    else if (!strcmp(check, "wait")) {
        MPI_Barrier(WORLD);
        printf("rank %d pid %d\n", rank, (int)getpid());
        fflush(stdout);
        pause();
    } else require(0, "check");
    return MPI_Finalize();
}
