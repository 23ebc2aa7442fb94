// Servers in Go: `listeners NAME`.
package main

import (
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

const address = "127.0.0.1:8000"

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func mark() {
	check(os.WriteFile("mark", fmt.Appendln(nil, os.Getpid()), 0o644))
}

// A handler takes a read lock twice, and a writer comes in between. /health needs no lock, and still answers.
func recursiveReadLock() {
	var settings sync.RWMutex
	var visits atomic.Int32
	http.HandleFunc("/health", func(http.ResponseWriter, *http.Request) {})
	http.HandleFunc("/", func(response http.ResponseWriter, _ *http.Request) {
		settings.RLock()
		defer settings.RUnlock()
		if visits.Add(1) == 20 {
			mark()
			go func() {
				settings.Lock()
				defer settings.Unlock()
				log.Println("reloaded")
			}()
			time.Sleep(time.Second)
		}
		settings.RLock()
		defer settings.RUnlock()
		fmt.Fprint(response, "hello")
	})
	check(http.ListenAndServe(address, nil))
}

// A background task leaks files, until no connection can be accepted. The server logs that, and tries again.
func leakedFiles() {
	check(syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 32, Max: 32}))
	var visits atomic.Int32
	http.HandleFunc("/", func(response http.ResponseWriter, _ *http.Request) {
		if visits.Add(1) == 15 {
			mark()
			go func() {
				for range time.Tick(100 * time.Millisecond) {
					syscall.Open(os.DevNull, syscall.O_RDONLY, 0)
				}
			}()
		}
		fmt.Fprint(response, "hello")
	})
	check(http.ListenAndServe(address, nil))
}

// Healthy. It sends back what it gets, to clients that seldom say anything.
func echo() {
	listener, err := net.Listen("tcp", address)
	check(err)
	for {
		client, err := listener.Accept()
		check(err)
		go func() {
			defer client.Close()
			io.Copy(client, client)
		}()
	}
}

// Healthy. It holds each request for news for 45 s, and then answers that there is none.
func heldPolls() {
	http.HandleFunc("/", func(http.ResponseWriter, *http.Request) {})
	http.HandleFunc("/news", func(response http.ResponseWriter, _ *http.Request) {
		time.Sleep(45 * time.Second)
		fmt.Fprint(response, "none")
	})
	check(http.ListenAndServe(address, nil))
}

func main() {
	map[string]func(){
		"recursive_read_lock": recursiveReadLock,
		"leaked_files":        leakedFiles,
		"echo":                echo,
		"held_polls":          heldPolls,
	}[os.Args[1]]()
}
