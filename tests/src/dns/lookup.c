// Prints the addresses that getaddrinfo finds for a name. Set-up links it with musl.
#include <netdb.h>
#include <stdio.h>

int main(int count, char **arguments) {
    if (count != 2)
        return 1;
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM}, *found;
    int error = getaddrinfo(arguments[1], NULL, &hints, &found);
    if (error) {
        fprintf(stderr, "%s\n", gai_strerror(error));
        return 2;
    }
    for (; found; found = found->ai_next) {
        char text[64];
        if (getnameinfo(found->ai_addr, found->ai_addrlen, text, sizeof text, NULL, 0, NI_NUMERICHOST))
            return 1;
        puts(text);
    }
}
