<?php

spl_autoload_register(function ($class) {
    require preg_replace('#^Thrift/#', '/usr/lib/php/', strtr($class, '\\', '/')) . '.php';
});

[, $host, $port, $topic] = $argv;
$socket = new Thrift\Transport\TSocket($host, (int) $port);
$socket->setRecvTimeout(60000);
$transport = new Thrift\Transport\TFramedTransport($socket);
$transport->open();
$broker = new Quire\BrokerClient(new Thrift\Protocol\TBinaryProtocol($transport));

$message = new Quire\Message(['headers' => [new Quire\Header(['key' => 'colour', 'value' => 'red'])]]);
$broker->send(new Quire\SendRequest(['topic' => $topic, 'messages' => [$message]]));
$request = new Quire\FetchRequest(['positions' => [new Quire\Position(['topic' => $topic])]]);
$header = $broker->receive($request)[0]->messages[0]->message->headers[0];
echo "$header->key=$header->value\n";
try {
    $broker->describeTopic('absent');
} catch (Quire\QuireError $e) {
    echo "$e->code\n";
}
