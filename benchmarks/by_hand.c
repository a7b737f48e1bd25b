/* Three problems of science.py with their gradients, derived and written by hand. Each runs on one thread. */
#include <stdlib.h>
#include <string.h>

#ifdef __AVX512F__
enum { LANES = 16, CHAINS = 24 };
#else
enum { LANES = 8, CHAINS = 12 };
#endif
typedef float Vector __attribute__((vector_size(4 * LANES)));
volatile float sink = 1;

/* Independent chains of multiply-adds that never leave the registers. Returns how many it did. */
double spin(int steps) {
    Vector chains[CHAINS], factor = sink + (Vector){0};
    for (int i = 0; i < CHAINS; i++) chains[i] = factor * (float)i;
    for (int step = 0; step < steps; step++) {
#pragma GCC unroll 24
        for (int i = 0; i < CHAINS; i++) chains[i] = chains[i] * factor + factor;
    }
    for (int i = 0; i < CHAINS; i++) sink = chains[i][i % LANES] > 0 ? 1 : sink;
    return (double)steps * CHAINS * LANES;
}

typedef struct { double x, y, z; } State;

static inline State along(State a, double h, State b) { return (State){a.x + h * b.x, a.y + h * b.y, a.z + h * b.z}; }

static inline State rate(const double *p, State s) {
    return (State){p[0] * (s.y - s.x), s.x * (p[1] - s.z) - s.y, s.x * s.y - p[2] * s.z};
}

static inline State pull_back(const double *p, State s, State d, double *dp) {
    dp[0] += d.x * (s.y - s.x), dp[1] += d.y * s.x, dp[2] -= d.z * s.z;
    return (State){d.y * (p[1] - s.z) + d.z * s.y - d.x * p[0], d.x * p[0] - d.y + d.z * s.x, -d.y * s.x - d.z * p[2]};
}

void lorenz(const double *restrict p, const State *restrict data, double *restrict gradient) {
    enum { STEPS = 2000 };
    static State tape[STEPS + 1][4];
    const double h = 1e-3;
    double dp[3] = {0};
    State y = {1, 1, 1}, dy = {0}, zero = {0};
    for (int t = 0; t < STEPS; t++) {
        State *at = tape[t], a = rate(p, at[0] = y), b = rate(p, at[1] = along(y, h / 2, a));
        State c = rate(p, at[2] = along(y, h / 2, b)), d = rate(p, at[3] = along(y, h, c));
        tape[t + 1][0] = y = along(y, h / 6, along(along(along(a, 2, b), 2, c), 1, d));
    }
    for (int t = STEPS - 1; t >= 0; t--) {
        dy = along(dy, 2.0 / (3 * STEPS), along(tape[t + 1][0], -1, data[t]));
        State sixth = along(zero, h / 6, dy), third = along(zero, h / 3, dy), d = pull_back(p, tape[t][3], sixth, dp);
        State c = pull_back(p, tape[t][2], along(third, h, d), dp);
        State b = pull_back(p, tape[t][1], along(third, h / 2, c), dp);
        State a = pull_back(p, tape[t][0], along(sixth, h / 2, b), dp);
        dy = along(along(along(along(dy, 1, d), 1, c), 1, b), 1, a);
    }
    memcpy(gradient, dp, sizeof dp);
}

/* Over all ordered pairs, so that the inner loop is vectorised. */
void lennard_jones(const State *restrict points, State *restrict gradient, double *restrict energy) {
    enum { COUNT = 1000 };
    static double x[COUNT], y[COUNT], z[COUNT];
    for (int i = 0; i < COUNT; i++) x[i] = points[i].x, y[i] = points[i].y, z[i] = points[i].z;
    double total = 0;
    for (int i = 0; i < COUNT; i++) {
        double fx = 0, fy = 0, fz = 0;
        for (int j = 0; j < COUNT; j++) {
            double dx = x[i] - x[j], dy = y[i] - y[j], dz = z[i] - z[j], square = dx * dx + dy * dy + dz * dz;
            double inverse = 1 / (square + (square == 0 ? 1.0 : 0.0)), sixth = inverse * inverse * inverse;
            double slope = -24 * (2 * sixth - 1) * sixth * inverse;
            total += 2 * sixth * (sixth - 1), fx += slope * dx, fy += slope * dy, fz += slope * dz;
        }
        gradient[i] = (State){fx, fy, fz};
    }
    *energy = total;
}

void wave(const double *restrict speed, const double *restrict pulse, double *restrict gradient) {
    enum { N = 96, STEPS = 300 };
    typedef double Field[N + 2][N + 2]; /* with a border of zeros */
    static Field u[STEPS + 2], slopes[3], weighted, c, dc;
#define EVERY for (int i = 1; i <= N; i++) for (int j = 1; j <= N; j++)
#define FIVE_POINT(f) (f[i + 1][j] + f[i - 1][j] + f[i][j + 1] + f[i][j - 1] - 4 * f[i][j])
    EVERY c[i][j] = 0.2 * speed[(i - 1) * N + j - 1] * speed[(i - 1) * N + j - 1], dc[i][j] = 0;
    for (int t = 0; t < STEPS; t++) {
        EVERY u[t + 2][i][j] = 2 * u[t + 1][i][j] - u[t][i][j] + c[i][j] * FIVE_POINT(u[t + 1]);
        u[t + 2][49][6] += pulse[t];
    }
    memset(slopes, 0, sizeof slopes);
    for (int t = STEPS - 1; t >= 0; t--) {
        double(*restrict now)[N + 2] = slopes[(t + 1) % 2], (*restrict other)[N + 2] = slopes[t % 2];
        for (int i = 1; i <= N; i += 4) now[i][N - 5] += 2 * u[t + 2][i][N - 5];
        EVERY dc[i][j] += now[i][j] * FIVE_POINT(u[t + 1]), weighted[i][j] = now[i][j] * c[i][j];
        EVERY other[i][j] = 2 * now[i][j] - other[i][j] + FIVE_POINT(weighted);
    }
    EVERY gradient[(i - 1) * N + j - 1] = 0.4 * speed[(i - 1) * N + j - 1] * dc[i][j];
}
