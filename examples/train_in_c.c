/* Learns to tell the three arms of a spiral apart. train_in_c.py writes step.c and builds this. */

#include <stdio.h>

#include "step.c"

enum { BATCH = 32, WIDTH = 32, CLASSES = 3, STEPS = 4000, REPORT_EVERY = 1000 };

/* The inputs that the step gives back as next/..., in the order of the file. */
typedef struct {
    float w1[2][WIDTH], b1[WIDTH], w2[WIDTH][CLASSES];
    int64_t steps[1], updates[1];
} State;

static float uniform(float low, float high) { return low + (high - low) * rand() / RAND_MAX; }

static void draw_batch(float x[BATCH][2], int64_t labels[BATCH]) {
    for (int i = 0; i < BATCH; i++) {
        labels[i] = rand() % CLASSES;
        float radius = uniform(0.2f, 1);
        float angle = 6.2831853f * labels[i] / CLASSES + 5 * radius + uniform(-0.4f, 0.4f);
        x[i][0] = radius * cosf(angle);
        x[i][1] = radius * sinf(angle);
    }
}

static int count_right(float logits[BATCH][CLASSES], const int64_t labels[BATCH]) {
    int count = 0;
    for (int i = 0; i < BATCH; i++) {
        int best = 0;
        for (int c = 1; c < CLASSES; c++)
            if (logits[i][c] > logits[i][best]) best = c;
        count += best == labels[i];
    }
    return count;
}

int main(void) {
    static State now, next;
    for (int j = 0; j < WIDTH; j++) {
        now.w1[0][j] = uniform(-2, 2);
        now.w1[1][j] = uniform(-2, 2);
        now.b1[j] = uniform(-1, 1);
    }
    float x[BATCH][2], logits[BATCH][CLASSES], rate = 0.5f, loss, total = 0;
    int64_t labels[BATCH];
    float accepted, finite[5];
    int right = 0;
    for (int i = 1; i <= STEPS; i++) {
        draw_batch(x, labels);
        step(x, labels, &rate, now.w1, now.b1, now.w2, now.steps, now.updates, &loss, logits,
             next.w1, next.b1, next.w2, next.steps, next.updates, &accepted, finite);
        if (!accepted) return fprintf(stderr, "step %d is not finite\n", i), 1;
        now = next;
        /* Each batch is new, so these figures are from before the model has seen it. */
        total += loss;
        right += count_right(logits, labels);
        if (i % REPORT_EVERY == 0) {
            printf("step %d: loss %.3f, accuracy %.1f%%\n", i, total / REPORT_EVERY,
                   100.0 * right / (REPORT_EVERY * BATCH));
            total = right = 0;
        }
    }
    return 0;
}
