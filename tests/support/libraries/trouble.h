// A test makes a stand-in library misbehave by writing a word to the file TROUBLE.
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static int in_trouble(const char *wanted)
{
	char word[16] = "";
	FILE *file = fopen(TROUBLE, "r");

	if (file) {
		fgets(word, sizeof(word), file);
		fclose(file);
	}
	if (!strncmp(word, "crash", 5))
		raise(SIGSEGV);
	while (!strncmp(word, "hang", 4))
		pause();
	return !strncmp(word, wanted, strlen(wanted));
}
