/* Unisono's C API. The C++ headers in this directory document each operation in full. */
#ifndef UNISONO_UNISONO_H
#define UNISONO_UNISONO_H
/* NOLINTBEGIN(modernize-*,performance-enum-size,readability-identifier-naming): this is C. */

#include <stddef.h>
#include <stdint.h>

#include "unisono/export.hpp"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct unisono_group unisono_group;
typedef struct unisono_store unisono_store;
typedef struct unisono_work unisono_work;

/* After UNISONO_INVALID_ARGUMENT the group stays usable. Other errors fail it on all ranks. */
typedef int unisono_status;
enum {
  UNISONO_OK,
  UNISONO_INVALID_ARGUMENT,
  UNISONO_TIMEOUT,
  UNISONO_PEER_LOST,
  UNISONO_MISMATCH,
  UNISONO_ABORTED,
  UNISONO_SYSTEM,
  UNISONO_NOT_A_MEMBER
};

typedef int unisono_type;
enum {
  UNISONO_BOOL,
  UNISONO_INT8,
  UNISONO_UINT8,
  UNISONO_INT16,
  UNISONO_UINT16,
  UNISONO_INT32,
  UNISONO_UINT32,
  UNISONO_INT64,
  UNISONO_UINT64,
  UNISONO_FLOAT16,
  UNISONO_BFLOAT16,
  UNISONO_FLOAT32,
  UNISONO_FLOAT64,
  /* A value followed by its location, without padding. UNISONO_MIN and UNISONO_MAX compare the
     values, and select the lowest location among equal ones. */
  UNISONO_INT32_INT32,
  UNISONO_INT64_INT64,
  UNISONO_FLOAT32_INT32,
  UNISONO_FLOAT64_INT64
};

typedef int unisono_op;
enum {
  UNISONO_SUM,
  UNISONO_AVERAGE,
  UNISONO_PRODUCT,
  UNISONO_MIN,
  UNISONO_MAX,
  UNISONO_BIT_AND,
  UNISONO_BIT_OR,
  UNISONO_BIT_XOR
};

enum { UNISONO_ANY_SOURCE = -1, UNISONO_NO_RANK = -2, UNISONO_ANY_TAG = INT32_MIN };

/* The message that a receive or probe matched. `source` is -1 if there is none. */
typedef struct unisono_message {
  int source;
  int tag;
  size_t bytes;
} unisono_message;

/* One rank's block in unisono_all_to_all_v(), whose arrays have one entry per rank. */
typedef struct unisono_piece {
  void* data;
  size_t count;
} unisono_piece;

UNISONO_EXPORT const char* unisono_version(void);
/* The message of this thread's last failed call. Valid until another call fails on the thread. */
UNISONO_EXPORT const char* unisono_error_message(void);
/* The rank that caused that failure, or -1. */
UNISONO_EXPORT int unisono_error_rank(void);

/* Stores, for a rendezvous without a launcher. All strings are UTF-8. */
UNISONO_EXPORT unisono_status unisono_store_in_file(const char* path, unisono_store** store);
UNISONO_EXPORT void unisono_store_destroy(unisono_store* store);

/* Joins the job of the launcher that started this process. A `timeout_ms` of 0 is the default. */
UNISONO_EXPORT unisono_status unisono_group_from_environment(int64_t timeout_ms,
                                                             unisono_group** group);
/* Performs the rendezvous at `url`: tcp://HOST:PORT or file://PATH. */
UNISONO_EXPORT unisono_status unisono_group_from_url(const char* url, int rank, int size,
                                                     int64_t timeout_ms, unisono_group** group);
UNISONO_EXPORT unisono_status unisono_group_from_store(unisono_store* store, int rank, int size,
                                                       int64_t timeout_ms, unisono_group** group);
UNISONO_EXPORT unisono_status unisono_subgroup(unisono_group* group, const int* ranks, size_t count,
                                               unisono_group** subgroup);
/* A collective that creates a subgroup for each `color`, ordered by `key` and then by rank. With a
   negative `color`, `subgroup` is set to null. */
UNISONO_EXPORT unisono_status unisono_split(unisono_group* group, int color, int key,
                                            unisono_group** subgroup);
UNISONO_EXPORT unisono_status unisono_abort(unisono_group* group);
/* Completes pending collectives and sends first. */
UNISONO_EXPORT void unisono_group_destroy(unisono_group* group);

/* These return -1 if `group` is null. */
UNISONO_EXPORT int unisono_rank(const unisono_group* group);
UNISONO_EXPORT int unisono_size(const unisono_group* group);

/* Recovery. All surviving ranks make these calls with the same `vote`, which may be null. */
typedef struct unisono_vote {
  const int* without; /* Ranks to exclude, even if they are alive. */
  size_t without_count;
  int64_t timeout_ms; /* 0 selects the group's timeout. */
  int allow_minority;
} unisono_vote;

/* Sets `all_ok` to whether every surviving rank passed a nonzero `ok`. */
UNISONO_EXPORT unisono_status unisono_agree(unisono_group* group, int ok, const unisono_vote* vote,
                                            int* all_ok);
/* `group` becomes unusable, and must still be destroyed. */
UNISONO_EXPORT unisono_status unisono_shrink(unisono_group* group, const unisono_vote* vote,
                                             unisono_group** new_group);
/* Admits `join_count` callers of unisono_join() or, if it is -1, all that are waiting. */
UNISONO_EXPORT unisono_status unisono_grow(unisono_group* group, unisono_store* store,
                                           int join_count, unisono_group** new_group);
UNISONO_EXPORT unisono_status unisono_join(unisono_store* store, int64_t timeout_ms,
                                           unisono_group** group);
/* Fills unisono_size() elements of `ranks` with each rank's number in the parent group, or with -1
   if it has none. */
UNISONO_EXPORT unisono_status unisono_parent_ranks(const unisono_group* group, int* ranks);

/* Operations block if `work` is null. Otherwise they return immediately, and the buffers must stay
   valid until the work is done. `input` may equal `output`. If a buffer has one block per rank,
   `count` is the number of elements in one block. */
UNISONO_EXPORT unisono_status unisono_all_reduce(unisono_group* group, const void* input,
                                                 void* output, size_t count, unisono_type type,
                                                 unisono_op op, unisono_work** work);
UNISONO_EXPORT unisono_status unisono_reduce(unisono_group* group, const void* input, void* output,
                                             size_t count, unisono_type type, unisono_op op,
                                             int root, unisono_work** work);
UNISONO_EXPORT unisono_status unisono_broadcast(unisono_group* group, void* data, size_t count,
                                                unisono_type type, int root, unisono_work** work);
UNISONO_EXPORT unisono_status unisono_all_gather(unisono_group* group, const void* input,
                                                 void* output, size_t count, unisono_type type,
                                                 unisono_work** work);
UNISONO_EXPORT unisono_status unisono_gather(unisono_group* group, const void* input, void* output,
                                             size_t count, unisono_type type, int root,
                                             unisono_work** work);
UNISONO_EXPORT unisono_status unisono_scatter(unisono_group* group, const void* input, void* output,
                                              size_t count, unisono_type type, int root,
                                              unisono_work** work);
UNISONO_EXPORT unisono_status unisono_reduce_scatter(unisono_group* group, const void* input,
                                                     void* output, size_t count, unisono_type type,
                                                     unisono_op op, unisono_work** work);
UNISONO_EXPORT unisono_status unisono_all_to_all(unisono_group* group, const void* input,
                                                 void* output, size_t count, unisono_type type,
                                                 unisono_work** work);
/* With empty or repeated blocks, this also implements a gather or scatter of unequal sizes. */
UNISONO_EXPORT unisono_status unisono_all_to_all_v(unisono_group* group,
                                                   const unisono_piece* inputs,
                                                   const unisono_piece* outputs, unisono_type type,
                                                   unisono_work** work);
UNISONO_EXPORT unisono_status unisono_scan(unisono_group* group, const void* input, void* output,
                                           size_t count, unisono_type type, unisono_op op,
                                           unisono_work** work);
/* Leaves the output of rank 0 unchanged. */
UNISONO_EXPORT unisono_status unisono_exclusive_scan(unisono_group* group, const void* input,
                                                     void* output, size_t count, unisono_type type,
                                                     unisono_op op, unisono_work** work);
UNISONO_EXPORT unisono_status unisono_barrier(unisono_group* group, unisono_work** work);
UNISONO_EXPORT unisono_status unisono_send(unisono_group* group, const void* data, size_t count,
                                           unisono_type type, int destination, int tag,
                                           unisono_work** work);
UNISONO_EXPORT unisono_status unisono_receive(unisono_group* group, void* data, size_t count,
                                              unisono_type type, int source, int tag,
                                              unisono_work** work);
/* Like unisono_receive(), but also accepts fewer than `count` elements. */
UNISONO_EXPORT unisono_status unisono_receive_at_most(unisono_group* group, void* data,
                                                      size_t count, unisono_type type, int source,
                                                      int tag, unisono_work** work);

/* In the following functions, `message` may be null. */

/* Blocks until both halves complete. `destination` and `source` may be UNISONO_NO_RANK. */
UNISONO_EXPORT unisono_status unisono_send_receive(unisono_group* group, const void* input,
                                                   size_t input_count, int destination,
                                                   int send_tag, void* output, size_t output_count,
                                                   int source, int receive_tag, unisono_type type,
                                                   unisono_message* message);
/* Blocks until a message arrives, without receiving it. */
UNISONO_EXPORT unisono_status unisono_probe(unisono_group* group, int source, int tag,
                                            unisono_message* message);
/* Like unisono_probe(), but does not block. */
UNISONO_EXPORT unisono_status unisono_try_probe(unisono_group* group, int source, int tag,
                                                unisono_message* message);

/* Nonzero once unisono_wait() would not block. */
UNISONO_EXPORT int unisono_done(const unisono_work* work);
/* Waits, frees `work` and returns the operation's status. If `source` is not null, it is set to the
   sender of a receive. */
UNISONO_EXPORT unisono_status unisono_wait(unisono_work* work, int* source);
/* Waits for all of `works`, frees them and sets them to null. Null entries are skipped. Returns the
   status of the first that failed. `messages` is null, or has `count` elements. */
UNISONO_EXPORT unisono_status unisono_wait_all(unisono_work** works, size_t count,
                                               unisono_message* messages);
/* Waits for one of `works` that is not null, frees it, sets it to null and returns its status. */
UNISONO_EXPORT unisono_status unisono_wait_any(unisono_work** works, size_t count, size_t* index,
                                               unisono_message* message);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,performance-enum-size,readability-identifier-naming) */
#endif
