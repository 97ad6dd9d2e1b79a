/* Calls every function of the C API, on two ranks. The argument is the path of a file store. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unisono/unisono.h>

#define CHECK(condition) check(condition, #condition, __LINE__)
#define OK(call) CHECK((call) == UNISONO_OK)
#define CHECK_REJECTED(call, text) \
  CHECK((call) == UNISONO_INVALID_ARGUMENT && strstr(unisono_error_message(), text) != NULL)

static void check(int is_true, const char* condition, int line) {
  if (is_true) return;
  fprintf(stderr, "line %d: %s; last error: %s\n", line, condition, unisono_error_message());
  exit(1);
}

static void test_collectives(unisono_group* group, int rank) {
  const int32_t input[2] = {1 + rank, 10 + 10 * rank};
  int32_t output[4] = {0};
  unisono_work* work = NULL;
  const unisono_piece block = {(void*)input, (size_t)rank + 1};
  const unisono_piece inputs[2] = {block, block};
  const unisono_piece outputs[2] = {{output, 1}, {output + 1, 2}};

  OK(unisono_all_reduce(group, input, output, 2, UNISONO_INT32, UNISONO_SUM, &work));
  while (!unisono_done(work)) continue;
  OK(unisono_wait(work, NULL));
  CHECK(output[0] == 3 && output[1] == 30);
  OK(unisono_reduce(group, input, rank == 1 ? output : NULL, 2, UNISONO_INT32, UNISONO_PRODUCT, 1,
                    NULL));
  CHECK(output[1] == (rank == 1 ? 200 : 30));
  OK(unisono_broadcast(group, output, 2, UNISONO_INT32, 1, NULL));
  CHECK(output[0] == 2 && output[1] == 200);
  OK(unisono_all_gather(group, input, output, 2, UNISONO_INT32, NULL));
  CHECK(output[0] == 1 && output[1] == 10 && output[2] == 2 && output[3] == 20);
  OK(unisono_gather(group, input, rank == 0 ? output : NULL, 1, UNISONO_INT32, 0, NULL));
  CHECK(output[1] == (rank == 0 ? 2 : 10));
  OK(unisono_scatter(group, rank == 1 ? input : NULL, output, 1, UNISONO_INT32, 1, NULL));
  CHECK(output[0] == (rank == 0 ? 2 : 20));
  OK(unisono_reduce_scatter(group, input, output, 1, UNISONO_INT32, UNISONO_MIN, NULL));
  CHECK(output[0] == (rank == 0 ? 1 : 10));
  OK(unisono_all_to_all(group, input, output, 1, UNISONO_INT32, NULL));
  CHECK(output[1] == (rank == 0 ? 2 : 20));
  OK(unisono_all_to_all_v(group, inputs, outputs, UNISONO_INT32, NULL));
  CHECK(output[0] == 1 && output[1] == 2 && output[2] == 20);
  OK(unisono_scan(group, input, output, 2, UNISONO_INT32, UNISONO_SUM, NULL));
  CHECK(output[1] == (rank == 0 ? 10 : 30));
  output[1] = -1;
  OK(unisono_exclusive_scan(group, input, output, 2, UNISONO_INT32, UNISONO_SUM, NULL));
  CHECK(output[1] == (rank == 0 ? -1 : 10));
  OK(unisono_all_reduce(group, input, output, 1, UNISONO_INT32_INT32, UNISONO_MAX, NULL));
  CHECK(output[0] == 2 && output[1] == 20);
}

static void test_matching(unisono_group* group, int rank) {
  const int32_t input[2] = {rank, 10 + rank};
  int32_t output[4] = {0};
  const int peer = 1 - rank;
  unisono_message messages[3];
  unisono_work* works[3] = {NULL};
  size_t index = 0;
  OK(unisono_send_receive(group, input, 2, rank == 0 ? 1 : UNISONO_NO_RANK, 3, output, 2,
                          rank == 1 ? 0 : UNISONO_NO_RANK, UNISONO_ANY_TAG, UNISONO_INT32,
                          messages));
  CHECK(rank == 0 ? messages[0].source == -1 : messages[0].tag == 3 && output[1] == 10);
  OK(unisono_try_probe(group, UNISONO_ANY_SOURCE, 9, messages));
  CHECK(messages[0].source == -1);
  OK(unisono_send(group, input, 2, UNISONO_INT32, peer, 4, NULL));
  OK(unisono_probe(group, UNISONO_ANY_SOURCE, UNISONO_ANY_TAG, messages));
  CHECK(messages[0].source == peer && messages[0].tag == 4 && messages[0].bytes == 8);

  OK(unisono_receive(group, output + 3, 1, UNISONO_INT32, rank, 5, &works[1]));
  OK(unisono_receive_at_most(group, output, 3, UNISONO_INT32, peer, UNISONO_ANY_TAG, &works[2]));
  OK(unisono_wait_any(works, 3, &index, messages));
  CHECK(index == 2 && works[2] == NULL && messages[0].bytes == 8 && output[1] == 10 + peer);
  OK(unisono_send(group, input + 1, 1, UNISONO_INT32, rank, 5, &works[0]));
  OK(unisono_wait_all(works, 3, messages));
  CHECK(works[0] == NULL && messages[1].source == rank && output[3] == 10 + rank);
  CHECK_REJECTED(unisono_wait_any(works, 3, &index, NULL), "is empty");
}

static void test_messages(unisono_group* group, int rank) {
  const double sent = 0.5 + rank;
  double output = 0;
  int source = -1;
  unisono_work* work = NULL;
  OK(unisono_receive(group, &output, 1, UNISONO_FLOAT64, UNISONO_ANY_SOURCE, 7, &work));
  OK(unisono_send(group, &sent, 1, UNISONO_FLOAT64, 1 - rank, 7, NULL));
  OK(unisono_wait(work, &source));
  CHECK(source == 1 - rank && output == 1.5 - rank);
}

static void test_invalid_arguments(unisono_group* group) {
  float data[2] = {0};
  unisono_group* other = NULL;
  CHECK_REJECTED(unisono_barrier(NULL, NULL), "group is null");
  CHECK_REJECTED(unisono_wait(NULL, NULL), "work is null");
  CHECK_REJECTED(unisono_broadcast(group, data, 2, 267, 0, NULL),
                 "267 is not a valid unisono_type");
  CHECK_REJECTED(unisono_all_reduce(group, data, data, 2, UNISONO_FLOAT32, -1, NULL),
                 "valid unisono_op");
  CHECK_REJECTED(unisono_all_to_all(group, data, data, SIZE_MAX / 2 + 2, UNISONO_FLOAT32, NULL),
                 "but the maximum is");
  CHECK_REJECTED(unisono_group_from_url("ftp://x", 0, 1, 0, &other), "ftp");
  CHECK(other == NULL);
}

static void test_other_groups(unisono_group* group, int rank, unisono_store* store) {
  const int reversed_ranks[2] = {1, 0};
  unisono_group* other = NULL;
  OK(unisono_subgroup(group, reversed_ranks, 2, &other));
  CHECK(unisono_rank(other) == 1 - rank);
  if (rank == 0) OK(unisono_abort(other));
  CHECK(unisono_barrier(other, NULL) == UNISONO_ABORTED && unisono_error_rank() == 1);
  unisono_group_destroy(other);

  OK(unisono_split(group, rank - 1, 0, &other));
  CHECK(rank == 0 ? other == NULL : unisono_size(other) == 1);
  unisono_group_destroy(other);

  OK(unisono_group_from_store(store, rank, 2, 0, &other));
  OK(unisono_barrier(other, NULL));
  unisono_group_destroy(other);
  OK(unisono_group_from_url("env://", rank, 2, 0, &other));
  OK(unisono_barrier(other, NULL));
  unisono_group_destroy(other);
}

/* Rank 0 is excluded, and rejoins through unisono_join(). */
static void test_recovery(unisono_group* group, int rank, unisono_store* store) {
  const int excluded_rank = 0;
  const unisono_vote vote = {&excluded_rank, 1, 0, 1};
  unisono_group* shrunk = NULL;
  unisono_group* grown = NULL;
  int results[2] = {1, 0};
  OK(unisono_agree(group, rank, NULL, results));
  CHECK(results[0] == 0);
  if (rank == 0) {
    OK(unisono_join(store, 0, &grown));
  } else {
    OK(unisono_shrink(group, &vote, &shrunk));
    OK(unisono_parent_ranks(shrunk, results));
    CHECK(unisono_size(shrunk) == 1 && results[0] == 1);
    OK(unisono_grow(shrunk, store, 1, &grown));
  }
  OK(unisono_parent_ranks(grown, results));
  CHECK(unisono_rank(grown) == 1 - rank && results[0] == 0 && results[1] == -1);
  OK(unisono_barrier(grown, NULL));
  unisono_group_destroy(grown);
  unisono_group_destroy(shrunk);
}

int main(int argc, char** argv) {
  unisono_group* group = NULL;
  unisono_store* store = NULL;
  OK(unisono_group_from_environment(120000, &group));
  CHECK(argc == 2 && unisono_size(group) == 2);
  test_invalid_arguments(group);
  test_collectives(group, unisono_rank(group));
  test_messages(group, unisono_rank(group));
  test_matching(group, unisono_rank(group));
  OK(unisono_store_in_file(argv[1], &store));
  test_other_groups(group, unisono_rank(group), store);
  test_recovery(group, unisono_rank(group), store);
  unisono_store_destroy(store);
  unisono_group_destroy(group);
  puts(unisono_version());
  return 0;
}
