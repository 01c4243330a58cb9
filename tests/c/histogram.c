/* Histograms, each sample checked against the edges. */
#include "harness.h"

static scatterops_bins make_bins(int64_t count, int32_t spacing) {
    return (scatterops_bins){sizeof(scatterops_bins),
                             count,
                             guarded_vector(SCATTEROPS_FLOAT32, count + 1),
                             SCATTEROPS_FLOAT32,
                             spacing,
                             1,
                             10,
                             90};
}

static scatterops_array make_samples(int64_t length) {
    const scatterops_array samples = guarded_array(SCATTEROPS_FLOAT32, 1, length, 1);
    for (int64_t at = 0; at < length; ++at)
        ((float *)samples.data)[at] = (float)draw(800) / 8;
    return samples;
}

static void check_ids(const scatterops_array *ids, const float *x, const scatterops_bins *bins) {
    const float *edges = bins->edges;
    const float last = edges[bins->count];
    for (int64_t at = 0; at < ids->rows; ++at) {
        const int32_t id = ((const int32_t *)ids->data)[at];
        if (id < 0)
            EXPECT(x[at] < edges[0] || x[at] > last);
        else
            EXPECT(x[at] == last ? id == bins->count - 1
                                 : edges[id] <= x[at] && x[at] < edges[id + 1]);
    }
}

static void test_bins(int64_t length, int64_t count, int32_t spacing) {
    const scatterops_array samples = make_samples(length);
    const scatterops_array ids = guarded_array(SCATTEROPS_INT32, 1, length, 1);
    int64_t *counts = guarded_vector(SCATTEROPS_INT64, count);
    int64_t *again = guarded_vector(SCATTEROPS_INT64, count);
    scatterops_bins bins = make_bins(count, spacing);
    EXPECT(RUN(histogram, counts, &samples, &bins) == SCATTEROPS_OK);
    bins.spacing = SCATTEROPS_GIVEN_EDGES;
    EXPECT(RUN(find_bins, ids.data, &samples, &bins) == SCATTEROPS_OK);
    check_ids(&ids, samples.data, &bins);
    EXPECT(RUN(bincount, again, count, &ids) == SCATTEROPS_OK);
    EXPECT(!memcmp(counts, again, (size_t)count * sizeof *counts));
    for (int64_t at = 0; at < length; ++at)
        if (((int32_t *)ids.data)[at] >= 0)
            --counts[((int32_t *)ids.data)[at]];
    for (int64_t bin = 0; bin < count; ++bin)
        EXPECT(counts[bin] == 0);
    release_buffers();
}

#define REFUSED(spoil, status, text)                                                               \
    {                                                                                              \
        scatterops_array samples = make_samples(9);                                                \
        scatterops_bins bins = make_bins(4, SCATTEROPS_GIVEN_RANGE);                               \
        int64_t *counts = guarded_vector(SCATTEROPS_INT64, 4);                                     \
        EXPECT(RUN(histogram, counts, &samples, &bins) == SCATTEROPS_OK);                          \
        (void)(spoil);                                                                             \
        EXPECT_ERROR(RUN(histogram, counts, &samples, &bins), status, text);                       \
        release_buffers();                                                                         \
    }

void test_histograms(void) {
    const int64_t lengths[] = {0, 1, 70001};
    const int64_t counts[] = {1, 80, 70000};
    for (int at = 0; at < COUNT(lengths) * COUNT(counts); ++at)
        for (int found = 0; found < 2; ++found)
            test_bins(lengths[at / COUNT(counts)], counts[at % COUNT(counts)],
                      found ? SCATTEROPS_FOUND_RANGE : SCATTEROPS_GIVEN_RANGE);
    REFUSED(bins.count = 0, VALUE, "the number of bins is 0")
    REFUSED(bins.spacing = 3, VALUE, "spacing is 3")
    REFUSED(bins.low = 91, VALUE, "range goes from 91 to 90")
    REFUSED(bins.edges = samples.data, VALUE, "samples shares memory with edges")
    REFUSED(counts = NULL, VALUE, "counts is at")
    REFUSED(samples.dtype = SCATTEROPS_INT32, TYPE, "edges is float32")
    REFUSED(samples.dtype = SCATTEROPS_BYTES4, TYPE, "samples is opaque")
    REFUSED((bins.spacing = SCATTEROPS_GIVEN_EDGES, ((float *)bins.edges)[2] = 0), INDEX,
            "after position 1")
}
