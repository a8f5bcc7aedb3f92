// `shoal-worker doctor`: one rank of a job that examines its hosts and links instead of serving.
#pragma once

// argv[0] is "doctor". Rank 0 prints the report. Returns the exit status.
int doctor_main(int argc, char **argv);
