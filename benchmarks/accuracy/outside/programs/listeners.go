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

func main() {
	map[string]func(){"recursive_read_lock": recursiveReadLock, "echo": echo}[os.Args[1]]()
}
